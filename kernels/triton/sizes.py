"""The ladder of step sizes. Each has its own grids and tiles, and a step runs as the smallest that holds it."""

from enum import Enum
from typing import NamedTuple

SLICE_ROWS = 256  # The logits exist for so many rows at a time.
_UNEVEN_ROWS = range(9, 65)  # Attention is split anyway for fewer, and for more its scratch would be too large.


class Rows(Enum):
    """An operation runs on a row for each token of the step, or only on the rows whose logits are wanted."""

    TOKENS = 0
    SAMPLES = 1


class Size(NamedTuple):
    """Upper bounds. A kernel reads the true numbers on the device, and its spare programs write nothing."""

    tokens: int
    chunks: int
    samples: int
    decodes: bool  # Every chunk has one token, or one and its drafts, and each row attends alone.
    uneven: bool = False  # One context is so long that the rest would wait for it, unless its attention is split.

    def of(self, rows: Rows) -> int:
        return self.tokens if rows is Rows.TOKENS else self.samples

    def holds(self, step: "Size") -> bool:
        fits = self.tokens >= step.tokens and self.chunks >= step.chunks and self.samples >= step.samples
        return fits and (step.decodes or not self.decodes) and (step.uneven or not self.uneven)


def ladder(max_tokens: int, max_chunks: int) -> list[Size]:
    """Cheapest first. Spare programs end at once, so doubling from rung to rung wastes next to nothing."""
    sizes = []
    for rows in _doublings(1, max_chunks):
        even = Size(rows, rows, rows, True)
        sizes += [even._replace(uneven=True), even] if rows in _UNEVEN_ROWS else [even]
    for tokens in _doublings(16, max_tokens):
        chunks = min(tokens, max_chunks)
        usual = min(tokens, max(chunks, SLICE_ROWS))  # More than this are sampled only to score a prompt.
        sizes += [Size(tokens, chunks, samples, False) for samples in sorted({usual, tokens})]
    return sizes


def _doublings(first: int, last: int) -> list[int]:
    return [first, *_doublings(2 * first, last)] if first < last else [last]
