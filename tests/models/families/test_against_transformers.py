"""Every family's logprobs against transformers'."""

import pytest
import torch

from tests.models.arena import Arena
from tests.models.families.cases import WINDOW, every_case, first_cases
from tests.models.families.scoring import random_tokens, score

LONG, SHORT = random_tokens(4 * WINDOW + 3), random_tokens(21, seed=1)  # They fall in different regimes of LongRoPE.


def scores_of(folder, dtype, *prompts, quantization=None):
    with Arena(folder, dtype, quantization=quantization) as arena:
        arena.fill_kv_with_nan()
        runner = arena.runner(threads=1, max_model_len=len(LONG))
        return [score(arena, runner, prompt) for prompt in prompts]


def errors_of(saved, tokens, ids, logprobs):
    return (logprobs - saved.logprobs(tokens).gather(1, ids)).abs()


@pytest.mark.parametrize("case", every_case())
def test_float32_is_within_a_thousandth_however_the_checkpoint_is_spelled(saved):
    long, short = scores_of(saved.folder, "float32", LONG, SHORT)
    assert errors_of(saved, LONG, *long).max() < 1e-3
    assert errors_of(saved, SHORT, *short).max() < 1e-3
    (respelled,) = scores_of(saved.respelled_folder, "float32", LONG)
    assert all(map(torch.equal, respelled, long))


@pytest.mark.parametrize("case", first_cases())
def test_bfloat16_and_int8_are_near(saved):
    """By the median, since rounding may send a token to another expert."""
    spread = saved.logprobs(LONG).std(-1).mean()
    for quantization, share in (None, 0.02), ("int8", 0.1):
        (scores,) = scores_of(saved.folder, "bfloat16", LONG, quantization=quantization)
        assert errors_of(saved, LONG, *scores).median() < share * spread
