"""Whole models, in the passes that replicas with unequal work make together."""

import pytest

from greenroom.kernels.step import Chunk
from greenroom.messages.layout import Layout
from greenroom.messages.sampling import Sampling
from tests.models.families.cases import THOROUGH
from tests.models.shares.layouts import ONE, PROMPTS, SMALL, on_arenas, result_of
from tests.models.shares.test_families import MIXTURES, named
from tests.models.tables import Tables

LAYOUT = Layout(1, 2, 2, whole_experts=True)
# How far each replica has got with its prompt after each pass. The last pass has nobody's tokens.
ENDS = [40, 40, 41, 45, 45], [0, 5, 6, 6, 6]


def read_on(arena, replica):
    runner, tables, picks = arena.runner(**SMALL), Tables(arena.info.cache_groups, range(arena.pages)), []
    for start, end in zip([0, *ENDS[replica]], ENDS[replica], strict=False):
        tokens, sampling = PROMPTS[replica][start:end], Sampling(seed=end, top_logprobs=5) if start else None
        picks += runner.run([Chunk(tokens, start, tables.for_chunk(start, end), sampling)] if tokens else [])
    return picks


@pytest.mark.parametrize("case", named(*MIXTURES if THOROUGH else ["gemma4", "jamba"]))
def test_replicas_that_share_experts_each_have_the_bits_of_one_device(saved):
    alone = result_of(ONE, saved.folder, lambda arena: [read_on(arena, replica) for replica in range(2)])
    together = on_arenas(LAYOUT, saved.folder, lambda arena: read_on(arena, arena.peers.rank.replica))
    for rank, picks in zip(LAYOUT.all_ranks, together, strict=True):
        assert picks == [pick if rank.stage else None for pick in alone[rank.replica]]
