"""A quick trial of the first promise, for a chip or a model that no test has seen."""

import random

from greenroom.messages.media import Span
from greenroom.messages.model import CacheGroup, ModelInfo, pages_for
from greenroom.messages.pooling import Brief
from greenroom.messages.sampling import Logprobs, Sampling
from greenroom.models.runner import Chunk, Runner

SLOTS = 2
_LONGEST_TOKENS = 1100  # Past two of attention's segments.
_TOP_LOGPROBS = 5


def pages_needed(model: ModelInfo, context_tokens: int) -> int:
    return len(model.cache_groups) * (pages_for(min(context_tokens, _LONGEST_TOKENS)) + 1)


def gives_same_bits(runner: Runner, sequences: int) -> bool:
    """Whether a prompt scores the same in the largest steps, in smaller ones, and a token at a time among others.

    It overwrites the first `pages_needed` pages and `SLOTS` slots.
    """
    length, largest = min(runner.limits.positions, _LONGEST_TOKENS), runner.limits.tokens
    tokens = random.Random(0).choices(range(runner.info.vocab_size), k=length + 1)
    if runner.info.pooler:
        return _pools_alike(runner, tokens[: max(1, min(length, largest // 2))], sequences)
    # Each step is a number of the prompt's tokens, and a number of other sequences.
    crowds = [(1, count - 1) for count in _doublings(min(sequences, largest))]
    chunks = [(count, 0) for count in _ladder(min(largest, length // 2))[1:]]
    whole = _scores(runner, tokens, [])
    return len(whole) == length and whole == _scores(runner, tokens, chunks + crowds)


def _pools_alike(runner: Runner, tokens: list[int], sequences: int) -> bool:
    """Whether a passage has the same vector alone, and in ever larger crowds."""
    groups, spans = runner.info.cache_groups, [Span(0, len(tokens), runner.info.whole_tokens > 0, shape=Brief())]
    own = Chunk(tokens, 0, _tables(groups, len(groups), pages_for(len(tokens)), slot=1), Sampling(), spans=spans)
    other = Chunk(tokens[:1], 0, _tables(groups, first_page=0, pages=1, slot=0), Sampling())
    crowds = _doublings(min(sequences, runner.limits.tokens - len(tokens) + 1))
    picks = [runner.run([other] * (count - 1) + [own])[-1] for count in crowds]
    return all(pick and pick.vector and pick == picks[0] for pick in picks)


def _doublings(largest: int) -> list[int]:
    """On a GPU each of these may have tiles of its own, and a stream meets them all as the load changes."""
    return sorted({min(1 << power, largest) for power in range(largest.bit_length() + 1)})


def _ladder(largest: int) -> list[int]:
    """Sizes that are likely to get different tiles."""
    return [*_ladder(largest // 4), largest] if largest > 4 else sorted({1, largest})


def _scores(runner: Runner, tokens: list[int], last_steps: list[tuple[int, int]]) -> list[Logprobs]:
    groups, length, largest = runner.info.cache_groups, len(tokens) - 1, runner.limits.tokens
    rest = max(0, length - sum(count for count, _ in last_steps))
    steps = [(min(largest, rest - start), 0) for start in range(0, rest, largest)] + last_steps
    # The others all write to one page and one slot, since nothing that they compute is looked at.
    tables = _tables(groups, first_page=len(groups), pages=pages_for(length), slot=1)
    other = Chunk(tokens[:1], 0, _tables(groups, first_page=0, pages=1, slot=0), Sampling())
    scores: list[Logprobs] = []
    for count, others in steps:
        start, end = len(scores), min(length, len(scores) + count)
        if start < end:
            own = Chunk(
                tokens[start:end], start, tables, None, targets=tokens[start + 1 : end + 1], target_top=_TOP_LOGPROBS
            )
            pick = runner.run([other] * others + [own])[-1]
            scores += pick.scores if pick else ()  # There are none if the logits aren't finite.
    return scores


def _tables(groups: tuple[CacheGroup, ...], first_page: int, pages: int, slot: int) -> list[list[int]]:
    return [
        [slot, slot]
        if group.kind == "recurrent"
        else list(range(first_page + index, first_page + pages * len(groups), len(groups)))
        for index, group in enumerate(groups)
    ]
