"""`--quantization` on the Triton device, through a whole model."""

import math

from greenroom.models.runner import Chunk
from tests.models.arena import Arena
from tests.models.tables import Tables

TOKENS = list(range(5, 18))


def scored(folder, device, quantization):
    with Arena(folder, "float32", 8, quantization, device=device) as arena:
        tables = Tables(arena.info.cache_groups, range(8)).for_chunk(0, len(TOKENS) - 1)
        runner = arena.runner(max_model_len=16, max_step_tokens=16, threads=1)
        (pick,) = runner.run([Chunk(TOKENS[:-1], 0, tables, None, targets=TOKENS[1:])])
        return [score.chosen for score in pick.scores]


def test_a_model_loses_about_as_much_as_on_the_cpu(tiny_model):
    exact = scored(tiny_model, "cpu", None)
    for quantization in "int8", "int4":
        loss, cpu_loss = (math.dist(scored(tiny_model, device, quantization), exact) for device in ("cuda", "cpu"))
        assert cpu_loss / 10 < loss < 2 * cpu_loss
