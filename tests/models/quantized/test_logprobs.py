"""Logprobs through our kernels, against the dequantized model in transformers.

transformers in float64 is taken as the truth. What it loses in a narrower type is the measure of what we may lose.
"""

import shutil

import pytest
import torch

from tests.models.arena import Arena
from tests.models.families.scoring import random_tokens, score
from tests.models.quantized.cases import CASES, every_family, named
from tests.models.quantized.writers import read, write

TOKENS = random_tokens(90)
FLOAT32_LEEWAY = 4  # Sums in another order round as much but not alike, and the worst of 1,900 errors varies.


def errors(saved, dtype, folder=None):
    """Ours and transformers'."""
    with Arena(folder or saved.folder, dtype) as arena:
        arena.fill_kv_with_nan()
        ids, ours = score(arena, arena.runner(threads=1, max_model_len=len(TOKENS)), TOKENS)
    truth, theirs = (saved.logprobs(TOKENS, x).gather(1, ids) for x in (torch.float64, getattr(torch, dtype)))
    return (ours - truth).abs(), (theirs - truth).abs()


@pytest.mark.parametrize("case", named(*CASES) + every_family())
def test_float32_differs_by_rounding_alone(saved):
    ours, theirs = errors(saved, "float32")
    assert ours.max() < FLOAT32_LEEWAY * theirs.max() < 1e-3


@pytest.mark.parametrize("case", named(*CASES))
def test_bfloat16_is_no_further_off_than_transformers_is(saved):
    """By the median, since rounding may send a token to another expert."""
    ours, theirs = errors(saved, "bfloat16")
    assert ours.median() <= theirs.median()


@pytest.mark.parametrize("case", named("gptq-8-asymmetric-channel"))
def test_the_float32_check_sees_one_8_bit_code_that_is_off_by_one(saved, tmp_path):
    folder = shutil.copytree(saved.folder, tmp_path / "changed")
    tensors = read(folder)
    tensors["model.layers.0.mlp.down_proj.qweight"][0, 0] ^= 1
    write(folder, tensors)
    ours, theirs = errors(saved, "float32", folder)
    assert ours.max() > FLOAT32_LEEWAY * theirs.max()
