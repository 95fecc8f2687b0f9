"""Families through the Triton backend, against the CPU. With no GPU this runs in the interpreter, which is slow."""

import pytest

from greenroom.messages.sampling import Sampling
from greenroom.models.runner import Chunk
from tests.models.arena import Arena
from tests.models.families.cases import THOROUGH, WINDOW, first_cases
from tests.models.families.scoring import random_tokens
from tests.models.quantized.cases import CASES, named
from tests.models.tables import Tables

IN_CI = {"gemma4", "gpt2", "fallback-olmoe"}  # They use most of the operations. The others have tests of their own.
QUANTIZED = named(*CASES) if THOROUGH else named("gptq-v2-mixed", "gptq-moe-act-order", "ct-nvfp4", "ct-mixed")
PROMPT = random_tokens(WINDOW + 5)
GREEDY = Sampling(temperature=0, top_logprobs=5)


def picks_on(device, folder):
    """A prompt that is longer than the window, and then one more token."""
    with Arena(folder, "float32", pages=32, slots=2, device=device) as arena:
        arena.fill_kv_with_nan()
        runner = arena.runner(max_model_len=64, max_step_tokens=48, threads=1)
        tables, regime = Tables(arena.info.cache_groups, range(32)), int(arena.info.short_rope_tokens is not None)
        spans = (0, len(PROMPT) - 1), (len(PROMPT) - 1, len(PROMPT))
        return [runner.run([Chunk(PROMPT[a:b], a, tables.for_chunk(a, b), GREEDY, regime=regime)])[0] for a, b in spans]


@pytest.mark.thorough(but=["gpt2", "gptq-*", "ct-*"])
@pytest.mark.parametrize("case", [case for case in first_cases() if THOROUGH or case.id in IN_CI] + QUANTIZED)
def test_triton_agrees_with_the_cpu(saved):
    for ours, expected in zip(picks_on("cuda", saved.folder), picks_on("cpu", saved.folder), strict=True):
        assert ours.token == expected.token
        assert dict(ours.logprobs.top) == pytest.approx(dict(expected.logprobs.top), abs=1e-4)
