"""What a checkpoint's other files may be, and may say."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from greenroom.models.errors import ModelError
from greenroom.models.hub import find_model
from greenroom.models.loading import Checkpoint
from greenroom.models.vocabulary import load_vocabulary, vocabulary_of
from tests.checkpoints import tiny_checkpoint
from tests.mock_hub import mock_hub
from tests.models.arena import digest_of
from tests.models.pooling.rig import Rig
from tests.models.test_hub import find
from tests.pooling import E5, LONG_TEXT, TEXTS, VECTOR_TOLERANCE, edit_json, tiny_pooler, write_modules


@pytest.fixture
def folder(tmp_path):
    tiny_pooler(tmp_path / "model", "BertModel")
    write_modules(tmp_path / "model", {"pooling_mode": "mean"})
    return tmp_path / "model"


@pytest.mark.thorough
def test_e5_takes_512_tokens_and_agrees_even_with_only_a_vocab_txt(tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = [f"query: {text}" for text in (*TEXTS, f"{LONG_TEXT} {LONG_TEXT}")]
    expected = SentenceTransformer(E5, device="cpu").encode(texts)
    folder = shutil.copytree(find_model(E5), tmp_path / "e5", copy_function=lambda old, new: Path(new).symlink_to(old))
    (folder / "tokenizer.json").unlink()
    with Rig(folder) as rig:
        assert len(rig.job(texts[-1], -1).prompt_ids) == 512
        np.testing.assert_allclose(rig.vectors(texts, -1), expected, atol=VECTOR_TOLERANCE, rtol=0)
    assert b"".join(map(load_vocabulary(folder).piece, [7592, 2015])) == b" hellos"


def test_a_unigram_vocabulary_is_spelled():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("▁a", -1), ("b", -1)], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert vocabulary_of(tokenizer).pieces[1:] == [b" a", b"b"]


def test_the_digest_covers_how_it_pools(folder):
    before = digest_of(Checkpoint(folder, "auto"))
    edit_json(folder / "1_Pooling/config.json", pooling_mode="max")
    assert digest_of(Checkpoint(folder, "auto")) != before


@pytest.mark.parametrize(
    ("file", "changes", "complaint"),
    [
        ("config.json", {"architectures": ["MPNetModel"]}, "MPNetModel can't pool"),
        ("config.json", {"position_embedding_type": "rotary"}, "rotary.*position_embedding_type"),
        ("config.json", {"is_decoder": True}, "sets is_decoder"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling/config.json .*median"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"query_length": 32}, "sets query_length"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(folder, file, changes, complaint):
    edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=complaint):
        Checkpoint(folder, "auto")


@pytest.mark.parametrize(
    ("module", "complaint"),
    [
        ({"type": "sentence_transformers.models.LayerNorm"}, "lists Transformer, Pooling, LayerNorm"),
        ({"type": "custom.Normalize"}, "custom.Normalize"),
        ({"type": "sentence_transformers.models.Dense", "path": "2_Dense"}, "can't read .*2_Dense/config.json"),
        ({"type": "sentence_transformers.models.Dense", "path": "../model"}, "modules.json is not valid"),
    ],
)
def test_a_module_that_cannot_be_run_is_refused_by_name(folder, module, complaint):
    (folder / "modules.json").write_text(json.dumps([*json.loads((folder / "modules.json").read_text()), module]))
    with pytest.raises(ModelError, match=complaint):
        Checkpoint(folder, "auto")


def test_recurrent_layers_pool_only_the_last_token(tmp_path):
    config = {"architectures": ["MambaModel"], "vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1}
    edit_json(tmp_path / "config.json", **config)
    write_modules(tmp_path, {"pooling_mode": "mean"})
    with pytest.raises(ModelError, match="by lasttoken, not mean"):
        Checkpoint(tmp_path, "auto", dummy=True)


def test_a_reranker_that_picks_a_word_still_generates(tmp_path):
    write_modules(tiny_checkpoint(tmp_path), {}, "LogitScore")
    edit_json(tmp_path / "sentence_bert_config.json", transformer_task="text-generation")
    assert Checkpoint(tmp_path, "auto").info.task == "generate"


def test_a_snapshot_that_transformers_left_gets_its_pooling_files(folder, tmp_path):
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/model.safetensors").write_text("weights")
    with mock_hub({"some/model": folder}, tmp_path) as hub:
        snapshot = Path(find(hub, "some/model"))
        assert (snapshot / "2_Dense/model.safetensors").exists()
        shutil.rmtree(snapshot.parent.parent / "trees")
        shutil.rmtree(snapshot / "1_Pooling")
        (snapshot / "modules.json").unlink()
        find(hub, "some/model")
    assert (snapshot / "modules.json").exists() and (snapshot / "1_Pooling/config.json").exists()
