"""What the shared suite doesn't show of the fallback: its refusals, a checkpoint's own code, and a real server."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from greenroom.messages.prompts import Chat, Turn
from greenroom.models import registry, same_bits
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from greenroom.models.tokenizer import TextEncoder
from tests.chaos.workload import calm_answers, under_load
from tests.checkpoints import EOS_TOKEN_ID, write_tokenizer
from tests.models.arena import Arena
from tests.models.families.cases import VOCAB_SIZE
from tests.models.families.saved import Saved
from tests.models.families.scoring import random_tokens, score
from tests.models.families.tiny.fallback import CASES
from tests.servers import serve

WOMBAT = {
    "architectures": ["WombatForCausalLM"],
    "model_type": "wombat",
    "auto_map": {"AutoConfig": "wombat.WombatConfig", "AutoModelForCausalLM": "wombat.WombatForCausalLM"},
    "eos_token_id": EOS_TOKEN_ID,
}
SHAPES = {
    "tokens.weight": (VOCAB_SIZE, 30),
    "gain": (30,),
    "qkv.weight": (90, 30),
    "qkv.bias": (90,),
    "lm_head.weight": (VOCAB_SIZE, 30),
    "lm_head.bias": (VOCAB_SIZE,),
}


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """Exists once the checkpoint's code has run."""
    monkeypatch.setenv("WOMBAT_MARK", str(tmp_path / "mark"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path / "mark"


@pytest.fixture
def wombat(tmp_path, mark):
    folder = shutil.copytree(Path(__file__).with_name("wombat"), tmp_path / tmp_path.name)
    (folder / "config.json").write_text(json.dumps(WOMBAT))
    torch.manual_seed(0)
    save_file({name: 0.3 * torch.randn(shape) for name, shape in SHAPES.items()}, folder / "model.safetensors")
    write_tokenizer(folder, VOCAB_SIZE)
    own = {"tokenizer_class": "WombatTokenizer", "auto_map": {"AutoTokenizer": [None, "wombat.WombatTokenizer"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    return folder


def test_a_checkpoints_own_code_does_not_run_unless_it_is_trusted(wombat, mark):
    for load in lambda: Checkpoint(wombat, "auto"), lambda: TextEncoder(wombat):
        with pytest.raises(ModelError, match="runs only with --trust-remote-code"):
            load()
    registry.preload(wombat, trust_code=False)
    assert not mark.exists()


def test_trusted_code_gives_what_it_gives_in_transformers(wombat, mark):
    from transformers import AutoModelForCausalLM

    tokens = random_tokens(50)
    with Arena(wombat, trust_code=True) as arena:
        ids, logprobs = score(arena, arena.runner(), tokens)
    assert mark.exists()
    assert TextEncoder(wombat, trust_code=True).render(Chat((Turn("user", ("here",)),)), 0) == "Dig: here"
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(wombat, trust_remote_code=True)(torch.tensor([tokens])).logits
    assert (logprobs - logits[0, :-1].log_softmax(-1).gather(1, ids)).abs().max() < 1e-3


def test_a_family_ignores_code_even_if_it_is_trusted(tiny_model, wombat, mark):
    config = json.loads((tiny_model / "config.json").read_text()) | {"auto_map": WOMBAT["auto_map"]}
    registry.build(json.dumps(config).encode(), "float32", None, code_folder=wombat)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("counts", "ignores position_ids"),
        ("convolves", "mixes tokens outside"),
        ("stretches", "mixes tokens outside"),
        ("starts late", "its positions don't count up from 0"),
        ("asks the cache", "takes positions or other state from transformers' cache"),
        ("uses a weight", "uses qkv.weight in torch's sum"),
        ("skips keys", "has a mask or a bias of its own"),
        ("biases", "changes its attention mask itself"),
        ("passes more", "takes position_bias, which ours doesn't implement"),
        ("clips", "changes its logits by more than a scale and a soft cap"),
    ],
)
def test_code_that_would_run_wrongly_is_refused(wombat, quirk, reason):
    with pytest.raises(ModelError, match=f"WombatForCausalLM is not supported, even by the fallback: .*{reason}"):
        registry.build(json.dumps(WOMBAT | {"quirk": quirk}).encode(), "float32", None, code_folder=wombat)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64, "pad_token_id": 0}
LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("architecture", "model_type", "options", "reason"),
    [
        ("FalconMambaForCausalLM", "falcon_mamba", {}, "layers of type linear_attention|recurrent layers"),
        ("BloomForCausalLM", "bloom", {}, "uses ALiBi"),
        ("T5ForConditionalGeneration", "t5", {}, "has an encoder"),
        ("BertLMHeadModel", "bert", {"is_decoder": False}, "looks ahead"),
        ("OpenAIGPTLMHeadModel", "openai-gpt", {}, "outside transformers' attention interface"),
        ("Olmo2ForSequenceClassification", "olmo2", {}, "doesn't define it as a decoder"),
        ("Olmo2ForCausalLM", "olmo2", {"rope_parameters": LONGROPE}, "uses LongRoPE"),
        ("Olmo2ForCausalLM", "olmo2", {"hidden_act": "dig"}, "its code raised KeyError"),
    ],
)
def test_an_architecture_that_cannot_run_is_refused_by_name(architecture, model_type, options, reason):
    config = {"architectures": [architecture], "model_type": model_type, **SMALL, **options}
    with pytest.raises(ModelError, match=f"{architecture} is not supported, even by the fallback: .*({reason})"):
        registry.build(json.dumps(config).encode(), "float32", None)


def test_the_bits_hold_on_any_of_torchs_threads_but_only_with_padding(tmp_path, monkeypatch):
    """The second half shows that the start-up check can fail, and that the padding is needed."""
    folder = Saved(next(case for case in CASES if case.name == "olmo2"), tmp_path).folder
    with Arena(folder) as arena:
        runner, threads = arena.runner(max_model_len=300, max_step_tokens=300), torch.get_num_threads()
        torch.set_num_threads(3)
        try:
            assert same_bits.gives_same_bits(runner, 4)
            assert torch.get_num_threads() == 3
        finally:
            torch.set_num_threads(threads)
        monkeypatch.setattr("greenroom.models.fallback.stage.ROW_MULTIPLE", 1)
        assert not same_bits.gives_same_bits(runner, 4)


def test_a_family_never_imports_transformers(tiny_model):
    script = (
        "import pathlib, sys; from greenroom.models import loading, registry, runner;"
        "folder = pathlib.Path(sys.argv[1]); registry.preload(folder, trust_code=True);"
        "loading.Checkpoint(folder, 'auto'); print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", script, tiny_model], text=True) == "False\n"


@pytest.mark.thorough
def test_a_server_says_that_it_falls_back_and_loses_no_stream_to_a_kill(wombat):
    common = {"max_tokens": 200, "ignore_eos": True, "logprobs": 1, "temperature": 1}
    bodies = {seed: {"prompt": random_tokens(30 * seed), "seed": seed, **common} for seed in (1, 2, 3)}
    with serve(wombat, "--trust-remote-code", "--kv-cache-memory-bytes", "8M", "--threads", 1) as server:
        assert "WombatForCausalLM has no family here, so the fallback runs it, on transformers" in server.log
        assert "The same-tokens check passed" in server.log
        with under_load(server, calm_answers(server, bodies), bodies) as load:
            server.kill("executor")
            load.wait_for_answers()
        assert server.restarts()["executor"] == 1
