import json
import os
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.models import sources
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from tests.checkpoints import tiny_checkpoint
from tests.models.arena import Arena, digest_of

WEIGHTS = "model.safetensors"
NORM = "model.norm.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path)


def assert_refused(folder, complaint):
    with pytest.raises(ModelError, match=complaint) as refusal, Arena(folder):
        pass
    assert "\n" not in str(refusal.value)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = {name: x.clone() for name, x in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / WEIGHTS)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, 50_000, -1])
def test_a_cut_off_file_is_refused(folder, kept_bytes):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:kept_bytes])
    assert_refused(folder, "model.safetensors is cut off")


def test_a_file_that_shrinks_while_it_is_loaded_is_refused(folder):
    checkpoint = Checkpoint(folder, "auto")
    os.truncate(folder / WEIGHTS, 50_000)
    with pytest.raises(ModelError, match="is cut off"):
        checkpoint.load_privately(2)


@pytest.mark.parametrize("content", [b"version https://git-lfs.github.com/spec/v1\n", b"\x02" + bytes(7) + b"[]"])
def test_a_file_of_another_kind_is_refused(folder, content):
    (folder / WEIGHTS).write_bytes(content)
    assert_refused(folder, "model.safetensors is corrupt")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("model-00002-of-00003.safetensors", "can't read .*00002-of-00003.safetensors: No such file"),
        ("model.safetensors.index.json", "has no safetensors weights"),
        ("config.json", "can't read config.json"),
    ],
)
def test_a_missing_file_is_named(tmp_path, name, complaint):
    (tiny_checkpoint(tmp_path, shards=3) / name).unlink()
    assert_refused(tmp_path, complaint)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff"])
def test_broken_json_is_named(tmp_path, name, content):
    (tiny_checkpoint(tmp_path, shards=2) / name).write_bytes(content)
    assert_refused(tmp_path, f"{name} is (not valid|corrupt)")


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        (None, f"lacks the tensor {NORM}"),
        (torch.ones(77), rf"{NORM} has the shape \[77\], but config.json implies \[78\]"),
        (torch.ones(78, dtype=torch.int8), f"{NORM} is stored as I8"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(folder, tensor, complaint):
    edit_tensors(folder, {NORM: tensor})
    assert_refused(folder, complaint)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["MPNetModel"]}, "MPNetModel is not supported, even by the fallback"),
        ({"architectures": None}, "names no architecture"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"vocab_size": 2**31 - 1}, "has the shape"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "6 attention heads can't be shared evenly among 4"),
        ({"head_dim": 17}, "even head_dim"),
        ({"head_dim": 10**9}, "head_dim"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq, which is not supported"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(folder, changes, complaint):
    edit_config(folder, **changes)
    assert_refused(folder, complaint)


@pytest.mark.parametrize(("stored", "run"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "float32")])
def test_auto_picks_the_smallest_dtype_that_loses_nothing(tmp_path, stored, run):
    assert Checkpoint(tiny_checkpoint(tmp_path, dtype=stored), "auto").info.dtype == run


def test_the_digest_follows_the_weights_and_the_config_but_not_the_sharding(tmp_path):
    def digest(name, **settings):
        return digest_of(Checkpoint(tiny_checkpoint(tmp_path / name, **settings), "auto"))

    assert digest("plain") == digest("sharded", shards=3)
    assert len({digest("plain"), digest("other", seed=1), digest("theta", rope_theta=5.0)}) == 3


def test_the_digest_follows_one_bit_anywhere_whatever_the_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_BYTES", 4096)
    file, draw = tiny_checkpoint(tmp_path) / WEIGHTS, random.Random(0)
    digests, data = {digest_of(Checkpoint(tmp_path, "auto"), threads) for threads in (1, 3)}, file.read_bytes()
    assert len(digests) == 1
    for index in draw.sample(range(8 + int.from_bytes(data[:8], "little"), len(data)), 5):
        file.write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
        digests.add(digest_of(Checkpoint(tmp_path, "auto")))
    assert len(digests) == 6


def loaded(folder):
    return Checkpoint(folder, "auto").load_privately(1).tensor.numpy().tobytes()


def test_a_head_that_differs_from_the_embedding_is_used_though_the_config_ties_them(tmp_path):
    folder = tiny_checkpoint(tmp_path, vocab_size=8000)  # It is compared in two stretches.
    head = load_file(folder / WEIGHTS)[EMBEDDING].clone()
    head[7000, 0] += 1
    edit_tensors(folder, {HEAD: head})
    expected = loaded(folder)
    edit_config(folder, tie_word_embeddings=True)
    assert loaded(folder) == expected


def test_a_tied_table_may_be_stored_twice_or_as_the_head_alone(tmp_path):
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=True)
    expected = loaded(folder)
    edit_tensors(folder, {HEAD: load_file(folder / WEIGHTS)[EMBEDDING].clone()})
    assert loaded(folder) == expected
    edit_tensors(folder, {EMBEDDING: None})
    assert loaded(folder) == expected


def test_progress_rises_to_one(folder):
    shares = []
    Checkpoint(folder, "auto").load_privately(2, shares.append)
    assert shares == sorted(shares)
    assert 0 < shares[0] < shares[-1] == 1


def test_lossless_packing_refuses_what_it_would_lose(tmp_path):
    with pytest.raises(ModelError, match="add --dtype bfloat16"):
        Checkpoint(tiny_checkpoint(tmp_path / "wide", dtype="float32"), "auto", "lossless")
    file = tiny_checkpoint(tmp_path / "pruned") / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].relu()}, file)
    with pytest.raises(ModelError, match=r"lm_head\.weight can't be packed as lossless"):
        Checkpoint(file.parent, "auto", "lossless").load_privately(2)


def test_memory_falls_with_quantization(tmp_path):
    tiny_checkpoint(tmp_path, hidden_size=256, intermediate_size=1024, head_dim=64, num_hidden_layers=4)
    full, int8, int4 = (Checkpoint(tmp_path, "auto", name).info.weight_bytes for name in (None, "int8", "int4"))
    assert int8 < 0.54 * full
    assert int4 < 0.35 * full
