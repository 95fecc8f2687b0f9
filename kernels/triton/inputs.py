"""A step's inputs on the device. They lie at fixed addresses, so one recording serves every step."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from greenroom.kernels.limits import StepLimits
from greenroom.kernels.step import PICKED, Chunk
from greenroom.kernels.triton.sizes import Rows, Size
from greenroom.kernels.triton.tables import Tables, table_rows
from greenroom.kernels.triton.transfers import upload

Integers = NDArray[np.int32]

_ALIGNED = 4  # Words. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
# Up to here a step is short of programs, so each draft attends as a decode does, which can be split. In a larger one it
# matters more that a chunk's rows share their reads of the cache.
_MOST_VERIFYING_ROWS = 64


class Layout:
    """A step's chunks as rows, on the host."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.starts = _integers([chunk.start for chunk in chunks])
        self.lengths = _integers([len(chunk.tokens) for chunk in chunks])
        self.first_rows = _offsets(self.lengths)
        self.row_chunks, offsets = _spread(self.lengths)
        self.positions = self.starts[self.row_chunks] + offsets
        self.horizons = self.positions.copy()
        for index, chunk in enumerate(chunks):
            if chunk.spans and (horizons := chunk.horizons):
                self.horizons[self.first_rows[index] :][: len(horizons)] = horizons
        samples = _integers([chunk.sampled_rows for chunk in chunks])
        self.last_samples = _offsets(samples) + samples - 1
        sample_chunks, offsets = _spread(samples)
        self.sampled_rows = self.first_rows[sample_chunks] + offsets
        picks = _integers([chunk.picked_rows for chunk in chunks])
        picking = offsets >= (samples - picks)[sample_chunks]  # These are a chunk's last rows, and targets its first.
        self.sampled_rows += picking * (self.lengths - samples)[sample_chunks]
        # On an H100, one program reads a token in the time that all of them together read about 16.
        uneven = self.starts.max(initial=0) > max(4096, self.starts.sum() // 16)
        rows = len(self.positions)
        drafts = sum(len(chunk.drafts) for chunk in chunks) if rows <= _MOST_VERIFYING_ROWS else 0
        self.size = Size(rows, len(chunks), len(self.sampled_rows), rows == len(chunks) + drafts, bool(uneven))
        self.table_rows = _integers(table_rows(chunks))


class Blocks(NamedTuple):
    """Neighbouring rows of one chunk, which can share their reads of the cache. The costliest come first.

    Block i is the four words from `words + 4 * i`: its number of rows, which is 0 for a spare block, its first row,
    that row's position, and where its chunk's page table starts.
    """

    words: Tensor
    tokens: int  # 0 for the rows that attend alone.

    def most(self, size: Size) -> int:
        """How many programs a step of this size needs."""
        return _most_blocks(size, self.tokens)


class Inputs:
    """All are int32. Entries past the step's own numbers of rows, samples and chunks mean nothing."""

    def __init__(self, limits: StepLimits, max_chunks: int, device: torch.device) -> None:
        self._limits = limits
        self._max_chunks = max_chunks
        self._device = device
        self.seat_picks = torch.zeros(max(1, limits.seats), dtype=torch.int32, device=device)  # Outlives a step.
        self._tables = Tables(limits, max_chunks, device)
        self._feeds: dict[Hashable, tuple[Tensor, Callable[[Layout, Size], Integers]]] = {}
        lengths = [1] * 3 + [max_chunks] * 5 + [limits.tokens] * 5
        rooms = _integers([length + -length % _ALIGNED for length in lengths])
        self._offsets = _offsets(rooms).tolist()
        self._words = torch.zeros(int(rooms.sum()), dtype=torch.int32, device=device)
        fields: tuple[Tensor, ...] = self._words.split_with_sizes(rooms.tolist())
        (
            self._token_count,
            self._sample_count,
            self.chunk_count,
            self.chunk_rows,  # Each chunk's first row.
            self.chunk_starts,  # The position of that row.
            self.chunk_lengths,
            self.chunk_regimes,
            self.table_starts,  # Where each chunk's table starts in any group's `pages`.
            self.tokens,
            self.positions,
            self.horizons,  # The last position that each row sees.
            self.row_chunks,
            self.sampled_rows,  # The row of each sample.
        ) = fields

    def count(self, rows: Rows) -> Tensor:
        return self._token_count if rows is Rows.TOKENS else self._sample_count

    def pages(self, group: int) -> Tensor:
        """The page tables, each from its chunk's entry in `table_starts`."""
        return self._tables.of(group)

    def singles(self) -> Blocks:
        """A block for each chunk of one token, or for each row if the size is one of decodes."""
        return self._blocks(0)

    def blocks(self, tokens: int) -> Blocks:
        """The other chunks, cut into blocks of at most so many tokens."""
        return self._blocks(tokens)

    def feed(self, key: Hashable, words: int, fill: Callable[[Layout, Size], Integers]) -> Tensor:
        """An input that `fill` works out on the host for each step. Those who ask with one key share it."""
        if key not in self._feeds:
            self._feeds[key] = torch.empty(words, dtype=torch.int32, device=self._device), fill
        return self._feeds[key][0]

    def upload(self, layout: Layout, size: Size) -> None:
        """A token that is `PICKED` goes up as -1 - seat, and the embedding looks it up."""
        tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in layout.chunks), np.int32)
        picked = np.flatnonzero(tokens == PICKED)
        tokens[picked] = [-1 - layout.chunks[index].seat for index in layout.row_chunks[picked]]
        fields: tuple[Sequence[int] | Integers, ...] = (
            [layout.size.tokens],
            [layout.size.samples],
            [layout.size.chunks],
            layout.first_rows,
            layout.starts,
            layout.lengths,
            [chunk.regime for chunk in layout.chunks],
            layout.table_rows * self._tables.row_words,
            tokens,
            layout.positions,
            layout.horizons,
            layout.row_chunks,
            layout.sampled_rows,
        )
        words = np.zeros(len(self._words), np.int32)
        for offset, field in zip(self._offsets, fields, strict=True):
            words[offset : offset + len(field)] = field
        upload(words, self._words)
        self._tables.update(layout.chunks, layout.table_rows.tolist())
        for target, fill in self._feeds.values():
            if (values := fill(layout, size)).size:
                upload(values, target)

    def _blocks(self, tokens: int) -> Blocks:
        largest = Size(self._limits.tokens, self._max_chunks, 0, False)
        words = self.feed(
            ("blocks", tokens), 4 * _most_blocks(largest, tokens), partial(_cut, tokens, self._tables.row_words)
        )
        return Blocks(words, tokens)


def _most_blocks(size: Size, tokens: int) -> int:
    if not tokens:
        return size.chunks
    return 0 if size.decodes else min(size.tokens, size.tokens // tokens + min(size.chunks, size.tokens // 2))


def _cut(tokens: int, row_words: int, layout: Layout, size: Size) -> Integers:
    """Blocks of so many tokens from the longer chunks, or, for 0, the rows that attend alone."""
    alone, height = (layout.lengths == 1) | size.decodes, max(1, tokens)
    counts = -(-layout.lengths // height) * (~alone if tokens else alone)
    chunks, indices = _spread(counts.astype(np.int32))
    offsets = indices * height
    positions = layout.starts[chunks] + offsets
    rows = np.minimum(layout.lengths[chunks] - offsets, height)
    blocks = np.zeros((_most_blocks(size, tokens), 4), np.int32)
    columns = rows, layout.first_rows[chunks] + offsets, positions, layout.table_rows[chunks] * row_words
    blocks[: len(chunks)] = np.stack(columns, 1)[np.argsort(-positions)]
    return blocks


def _integers(values: Sequence[int]) -> Integers:
    return np.array(values, np.int32)


def _offsets(counts: Integers) -> Integers:
    return np.cumsum(counts, dtype=np.int32) - counts


def _spread(counts: Integers) -> tuple[Integers, Integers]:
    """For groups of these sizes laid end to end: each member's group, and its index within that."""
    groups = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return groups, np.arange(len(groups), dtype=np.int32) - _offsets(counts)[groups]
