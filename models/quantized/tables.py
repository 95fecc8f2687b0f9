"""A quantized matrix's tensors, each seen as a table with a row for each of the matrix's outputs."""

import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from greenroom.models.parts import transposed
from greenroom.models.shards import StoredTensor

WORD_BITS = 32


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

    def read_stored(self, buffer: mmap.mmap | None = None) -> Tensor:
        elements = math.prod(self.shape)
        return self.tensor.read(self.index * elements, elements, buffer).view(self.shape)

    def read(self, buffer: mmap.mmap | None = None) -> Tensor:
        stored = self.read_stored(buffer)
        return transposed(stored) if self.transposed else stored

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
        lowest, highest = self.table.read_stored().view(torch.uint8).aminmax()
        return int(lowest) == int(highest) == (value - self.offset) * (0x11 if self.bits == 4 else 1)


def in_order(bits: int) -> tuple[int, ...]:
    """The lanes of a word whose first output is lowest."""
    return tuple(range(WORD_BITS // bits))


def count_words(numbers: int, bits: int) -> int:
    return -(-numbers * bits // WORD_BITS)


def _nibbles(packed: Tensor) -> Tensor:
    """Each byte becomes two, with a nibble in the low half of each. Unlike a strided copy, this is vectorized."""
    pairs = packed.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).view(torch.uint8)
