"""A quantized matrix's tensors, each seen as a table with a row for each of the matrix's outputs."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from greenroom.models.shards import StoredTensor

WORD_BITS = 32
BAND_BYTES = 1 << 17
LEAST_BAND_ROWS = 16  # As many words fill a cache line of the transposed table.


@dataclass(frozen=True)
class Table:
    """A stored tensor, or one expert's slice of it. This kind has a whole number in each element."""

    name: str
    tensor: StoredTensor
    shape: tuple[int, int]  # Of the slice, as stored.
    index: int = 0
    transposed: bool = False  # Whether outputs run along the stored columns.
    outputs_per_row: int = 1

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.tensor.element_bytes

    def read(self, buffer: mmap.mmap | None = None) -> Tensor:
        rows, columns = self.shape
        if not self.transposed:
            return self._read_rows(0, rows, buffer)
        room = bytearray(self.size_bytes) if buffer is None else buffer
        out = torch.frombuffer(room, dtype=self.tensor.torch_dtype, count=rows * columns).view(columns, rows)
        first = 0
        for band in self.bands():
            out[:, first : first + len(band)] = band.T
            first += len(band)
        return out

    def read_some(self, wanted: Tensor, buffer: mmap.mmap) -> Tensor:
        """As `read`, but only the rows that serve these outputs are sure to be filled."""
        rows, columns = self.shape
        if self.transposed:  # Each stored row has some of every output.
            return self.read(buffer)
        needed = np.zeros(rows + 2, bool)
        needed[1 + wanted.numpy() // self.outputs_per_row] = True
        for first, end in np.flatnonzero(np.diff(needed)).reshape(-1, 2).tolist():
            self._read_rows(first, end - first, memoryview(buffer)[first * self.size_bytes // rows :])
        return torch.frombuffer(buffer, dtype=self.tensor.torch_dtype, count=rows * columns).view(rows, columns)

    def bands(self) -> Iterator[Tensor]:
        """The stored rows, a few at a time, so that a rearranged table is never held twice."""
        rows = self.shape[0]
        step = max(LEAST_BAND_ROWS, BAND_BYTES * rows // self.size_bytes)
        return (self._read_rows(first, min(step, rows - first)) for first in range(0, rows, step))

    def _read_rows(self, first: int, count: int, buffer: mmap.mmap | memoryview | None = None) -> Tensor:
        rows, columns = self.shape
        return self.tensor.read((self.index * rows + first) * columns, count * columns, buffer).view(count, columns)

    def rows(self, entries: Tensor, outputs: Tensor) -> Tensor:
        """A copy of the row that serves each output. `entries` is what `read` gave."""
        return entries.index_select(0, outputs // self.outputs_per_row)


@dataclass(frozen=True)
class Codes:
    """Unsigned numbers in a table's bytes, the lowest bits first. `offset` is added to each whole byte, and wraps.

    With `lanes`, a word holds numbers of several outputs: that of the first is in the place `lanes[0]`, and so on.
    The offset is then added to all of a word's numbers in one sum, so one that wraps carries into the next.
    """

    table: Table
    bits: int
    offset: int = 0
    lanes: tuple[int, ...] | None = None

    def read(self, buffer: mmap.mmap | None, wanted: Tensor | None) -> Tensor:
        if buffer is None or wanted is None:
            return self.table.read(buffer)
        return self.table.read_some(wanted // len(self.lanes) if self.lanes else wanted, buffer)

    def rows(self, entries: Tensor, outputs: Tensor) -> Tensor:
        """A byte for each number, and for any padding at the end of a row."""
        if self.lanes:
            words = entries.index_select(0, outputs // len(self.lanes))
            if self.offset:
                words += sum(self.offset << self.bits * lane for lane in self.lanes)
            shifts = self.bits * torch.tensor(self.lanes, dtype=torch.int32)[outputs % len(self.lanes)]
            codes = words.bitwise_right_shift_(shifts[:, None]).to(torch.uint8)
        else:
            codes = self.table.rows(entries.view(torch.uint8), outputs)
            codes = codes.add_(self.offset) if self.offset else codes
            codes = _nibbles(codes) if self.bits == 4 else codes
        return codes.bitwise_and_(0xF) if self.bits == 4 else codes

    def are_all(self, value: int) -> bool:
        byte = (value - self.offset) * (0x11 if self.bits == 4 else 1)
        return all(int(bound) == byte for band in self.table.bands() for bound in band.view(torch.uint8).aminmax())


def in_order(bits: int) -> tuple[int, ...]:
    """The lanes of a word whose first output is lowest."""
    return tuple(range(WORD_BITS // bits))


def count_words(numbers: int, bits: int) -> int:
    return -(-numbers * bits // WORD_BITS)


def _nibbles(packed: Tensor) -> Tensor:
    """Each byte becomes two, with a nibble in the low half of each. Unlike a strided copy, this is vectorized."""
    pairs = packed.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).view(torch.uint8)
