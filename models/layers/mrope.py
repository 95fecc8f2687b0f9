"""RoPE whose positions have three axes: time, row and column. Text has one position on all three."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.step import Chunk
from greenroom.models.errors import ModelError
from greenroom.models.rope import Rope

_FIRST_POSITIONS = 256


class Angles:
    """`rope_angles` on the host, as a table. It grows by fixed steps, so no bit depends on what was asked first."""

    def __init__(self, rope: Rope) -> None:
        if len(rope.frequencies) > 1:
            raise ModelError("LongRoPE is not supported for this architecture")
        self._frequencies, self._scale = np.array(rope.frequencies[0], np.float32), rope.scale
        self._table = self._compute(0, _FIRST_POSITIONS)

    def at(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Adds a last dimension: the cosines, and then the sines."""
        while (known := len(self._table)) <= positions.max():
            self._table = np.concatenate([self._table, self._compute(known, 2 * known)])
        return self._table[positions]

    def _compute(self, start: int, end: int) -> NDArray[np.float32]:
        radians = np.outer(np.arange(start, end, dtype=np.float32), self._frequencies).astype(np.float64)
        return np.array(np.hstack([np.cos(radians), np.sin(radians)]) * self._scale, np.float32)


class InterleavedRope:
    """The frequencies go to the axes in turn, until the row and the column have their `sections`. Time has the rest."""

    _given: Tensor

    def __init__(self, rope: Rope, sections: tuple[int, int, int]) -> None:
        self._angles = Angles(rope)
        pairs = range(len(rope.frequencies[0]))
        self._axes = np.array([pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs] * 2)

    def __call__(self, ops: Operations) -> Tensor:
        self._given = ops.given(len(self._axes), exact=True)
        return self._given

    def feed(self, chunks: Sequence[Chunk]) -> None:
        if chunks:
            time, row, column = self._angles.at(np.array([x for chunk in chunks for x in positions(chunk)]).T)
            self._given[: len(time)] = torch.from_numpy(self._axes.choose([time, row, column]))


def positions(chunk: Chunk) -> list[tuple[int, int, int]]:
    """A span's tokens are a grid of its `shape` at one time, which takes as many positions as its longer side."""
    found: list[tuple[int, int, int]] = []
    lag = 0

    def add_text(end: int) -> None:
        found.extend((at, at, at) for at in range(chunk.start + len(found) - lag, end - lag))

    for span in chunk.spans:
        if span.start >= chunk.end:
            break
        if span.end > chunk.start:
            add_text(span.start)
            time, columns = span.start - lag, span.shape[1]
            cells = range(max(span.start, chunk.start) - span.start, min(span.end, chunk.end) - span.start)
            found.extend((time, time + cell // columns, time + cell % columns) for cell in cells)
        lag += span.tokens - max(span.shape)
    add_text(chunk.end)
    return found
