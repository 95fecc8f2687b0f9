"""What goes into one forward pass, and what comes out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from greenroom.messages.model import pages_for
from greenroom.messages.sampling import MAX_TOP_LOGPROBS, Logprobs, Sampling

INT32_MAX = 2**31 - 1


class Chunk(NamedTuple):
    """Tokens of one sequence, to compute at the positions from `start` on."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[Sequence[int]]  # A page table for each cache group, from position 0.
    sampling: Sampling | None  # How to pick the token that follows the chunk, if one is wanted.


class Pick(NamedTuple):
    token: int  # -1 if the logits were not finite.
    logprobs: Logprobs | None


@dataclass
class StepLimits:
    """What a step must stay within, since the kernels check nothing. Recording an operation narrows them."""

    tokens: int
    samples: int
    positions: int
    vocab_size: int = INT32_MAX
    pages: int = INT32_MAX
    cache_groups: int = 0

    def check(self, chunks: Sequence[Chunk]) -> None:
        if (tokens := sum(len(chunk.tokens) for chunk in chunks)) > self.tokens:
            raise ValueError(f"a step holds at most {self.tokens} tokens, not {tokens}")
        if (samples := sum(chunk.sampling is not None for chunk in chunks)) > self.samples:
            raise ValueError(f"a step samples at most {self.samples} sequences, not {samples}")
        for chunk in chunks:
            self._check_chunk(chunk)

    def _check_chunk(self, chunk: Chunk) -> None:
        end = chunk.start + len(chunk.tokens)
        if not 0 <= chunk.start < end <= self.positions:
            raise ValueError(f"positions {chunk.start} to {end} are empty or outside 0 to {self.positions}")
        _check_range("token id", chunk.tokens, self.vocab_size)
        if len(chunk.pages) != self.cache_groups:
            raise ValueError(f"a chunk needs {self.cache_groups} page tables, not {len(chunk.pages)}")
        for table in chunk.pages:
            if len(table) < pages_for(end):
                raise ValueError(f"{end} tokens need {pages_for(end)} pages, not {len(table)}")
            _check_range("page", table, self.pages)
        if chunk.sampling is not None and not _in_range(chunk.sampling):
            raise ValueError(f"a setting is out of range in {chunk.sampling}")


def _check_range(what: str, numbers: Sequence[int], count: int) -> None:
    for number in min(numbers), max(numbers):
        if not 0 <= number < count:
            raise ValueError(f"{what} {number} is outside 0 to {count - 1}")


def _in_range(sampling: Sampling) -> bool:
    return (
        -(2**63) <= sampling.seed < 2**63
        and 0 <= sampling.choice < 2**63
        and 0 <= sampling.temperature < math.inf
        and sampling.top_k >= 0
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and 0 <= (sampling.top_logprobs or 0) <= MAX_TOP_LOGPROBS
    )
