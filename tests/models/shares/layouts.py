"""A checkpoint loaded by each rank of a layout, and a workload whose bits every layout must keep."""

import threading

from greenroom.kernels.step import NO_ADAPTER, Chunk
from greenroom.messages.layout import Layout, Rank
from greenroom.messages.sampling import Sampling
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from tests.models.arena import Arena
from tests.models.families.scoring import random_tokens, regime_for
from tests.models.tables import Tables
from tests.ranks import on_ranks

ONE = Layout()
PROMPTS = random_tokens(45), random_tokens(7, seed=1)
SMALL = {"threads": 1, "max_model_len": 64, "max_step_tokens": 64}


class RankArena(Arena):
    """transformers patches torch while it builds a model, so ranks that are threads must take turns."""

    _turn = threading.Lock()

    def __init__(self, *arguments, **settings):
        with self._turn:
            super().__init__(*arguments, **settings)

    def runner(self, **settings):
        with self._turn:
            return super().runner(**settings)


def name_of(layout):
    dealt = "-dealt" * layout.whole_experts + f"-dp{layout.replicas}" * (layout.replicas > 1)
    return f"tp{layout.tensor}-pp{layout.pipeline}{dealt}"


def on_arenas(layout, folder, work, dtype="float32", **settings):
    """Each rank's `work(arena)`."""

    def load_and_work(peers):
        with RankArena(folder, dtype, **{"pages": 32, "slots": 2} | settings, peers=peers) as arena:
            arena.fill_kv_with_nan()
            return work(arena)

    return on_ranks(layout, load_and_work)


def result_of(layout, folder, work, *arguments, **settings):
    """What the last stage gives, in which all its slices and all the replicas must agree."""
    results = on_arenas(layout, folder, work, *arguments, **settings)
    stages = [rank.stage for rank in layout.all_ranks]
    first, *others = (result for stage, result in zip(stages, results, strict=True) if stage == layout.pipeline - 1)
    assert all(other == first for other in others)
    assert "Pick(token=-" not in repr(first), "picks that failed would be equal too"
    return first


def recite(arena, runner=None, adapter=NO_ADAPTER):
    """Two sequences in a batch: a prefill, which is scored, and then single tokens, which read the cache.

    The tokens are given, as no stage but the last knows the picks. Only the first sequence has the adapter.
    """
    runner, pages, slots = runner or arena.runner(**SMALL), iter(range(arena.pages)), iter(range(arena.slots))
    tables, picks = [Tables(arena.info.cache_groups, pages, slots) for _ in PROMPTS], []
    for first, left in (0, 2), (-2, 1), (-1, 0):
        chunks = []
        for tokens, table, slot in zip(PROMPTS, tables, (adapter, NO_ADAPTER), strict=True):
            start, end = first % len(tokens), len(tokens) - left
            sampling, regime = Sampling(seed=start, top_logprobs=5), regime_for(arena.info, len(tokens))
            chunk = Chunk(tokens[start:end], start, table.for_chunk(start, end), sampling, regime=regime, adapter=slot)
            chunks.append(chunk._replace(targets=tokens[start + 1 : end], target_top=5))
        picks.append(runner.run(chunks))
    return picks


def fewest_slices(folder):
    """The least tensor-parallel size above 1 that divides it."""
    for slices in range(2, 8):
        try:
            Checkpoint(folder, "float32", rank=Rank(Layout(slices)))
            return slices
        except ModelError as error:
            assert "doesn't divide" in str(error)
    raise AssertionError("no small size divides it")
