"""--load-format dummy."""

import json

import pytest
import torch

from greenroom.messages.sampling import Sampling
from greenroom.models import sources
from greenroom.models.loading import Checkpoint
from greenroom.models.runner import Chunk
from greenroom.models.same_bits import gives_same_bits
from tests.checkpoints import TINY_CONFIG
from tests.models.arena import Arena, digest_of
from tests.models.families.cases import first_cases


def config_only(folder, **changes):
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | changes))
    return folder


def test_every_load_gets_the_same_weights_however_it_is_cut_up(tmp_path, monkeypatch):
    folder = config_only(tmp_path, vocab_size=30_000, attention_bias=True)
    whole = Checkpoint(folder, "auto", dummy=True).load_privately(2).tensor
    monkeypatch.setattr(sources, "PIECE_BYTES", 100_000)
    assert torch.equal(Checkpoint(folder, "auto", dummy=True).load_privately(1).tensor, whole)


def test_the_answer_depends_on_the_whole_prompt(tmp_path):
    with Arena(config_only(tmp_path), dummy=True) as arena:
        chunks = [Chunk([first, 7, 7], 0, [[first]], Sampling(temperature=0, top_logprobs=0)) for first in range(8)]
        logprobs = {pick.logprobs.chosen for pick in arena.runner().run(chunks)}
    assert len(logprobs) == 8
    assert all(-6 < logprob < -1 for logprob in logprobs)  # Neither flat nor certain.


@pytest.mark.parametrize("case", first_cases())
def test_every_family_runs_and_passes_the_start_up_check_of_its_bits(tmp_path, case):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [case.architecture]} | case.options))
    with Arena(tmp_path, dummy=True) as arena:
        assert gives_same_bits(arena.runner(max_model_len=60, max_step_tokens=32), 4)


@pytest.mark.parametrize(
    ("stated", "dtype"), [({}, "bfloat16"), ({"dtype": "float32"}, "float32"), ({"torch_dtype": "float32"}, "float32")]
)
def test_the_dtype_is_the_configs(tmp_path, stated, dtype):
    assert Checkpoint(config_only(tmp_path, **stated), "auto", dummy=True).info.dtype == dtype


def test_a_fingerprint_tells_them_from_the_real_ones(tiny_model):
    real, dummy = (digest_of(Checkpoint(tiny_model, "auto", dummy=dummy)) for dummy in (False, True))
    assert real != dummy
