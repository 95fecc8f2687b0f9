"""Matches the parts of a model's weights with a checkpoint's tensors, and cuts the copying into pieces."""

import math
import mmap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from greenroom.models.dummy import DummyShards, DummyTensor
from greenroom.models.parts import Part, scratch
from greenroom.models.shards import Shards, StoredTensor
from greenroom.models.weights import Weight

PIECE_BYTES = 2 << 20  # Small enough to be still in cache when it is packed.


class Source(NamedTuple):
    """One of the checkpoint's tensors, or one slice of it, and where it goes."""

    part: Part
    tensor: StoredTensor | DummyTensor
    weight: Weight
    first_row: int

    def pieces(self) -> Iterator["Piece"]:
        """A view needs all of its tensor at once. Anything else is read a few rows at a time."""
        elements, row_elements = math.prod(self.part.selected_shape), self.weight.row_elements
        step = elements if self.part.view else self.piece_rows * row_elements
        for start in range(0, elements, step):
            yield Piece(self, start, min(step, elements - start))

    @property
    def piece_rows(self) -> int:
        return max(1, PIECE_BYTES // (self.weight.row_elements * self.tensor.element_bytes))


class Piece(NamedTuple):
    source: Source
    first_element: int
    elements: int

    @property
    def size_bytes(self) -> int:
        return self.elements * self.source.tensor.element_bytes

    def copy(self, buffer: mmap.mmap) -> None:
        part, tensor, weight, first_row = self.source
        start = (part.index or 0) * math.prod(part.selected_shape) + self.first_element
        values = tensor.read(start, self.elements, buffer)
        if part.view:
            values = part.view(weight.viewable(values.view(part.selected_shape)))
            values = values.reshape(part.count_rows(weight.row_elements), weight.row_elements)
        first_row += self.first_element // weight.row_elements
        for rows in torch.split(values.view(-1, weight.row_elements), self.source.piece_rows):
            weight.fill(rows if rows.is_contiguous() else scratch(rows.shape, rows.dtype).copy_(rows), first_row)
            first_row += len(rows)


def find_sources(weights: Iterable[Weight], shards: Shards | DummyShards) -> Iterator[Source]:
    for weight in weights:
        first_row = 0
        for part in _as_stored(weight.parts, shards):
            yield Source(part, shards.find(part.name, part.shape), weight, first_row)
            first_row += part.count_rows(weight.row_elements)
        assert first_row == weight.rows, f"the spellings of {weight.parts[0].name} differ in size"


def _as_stored(parts: Iterable[Part], shards: Shards | DummyShards) -> Iterator[Part]:
    """If no spelling is there, the first is the one that is reported missing."""
    for part in parts:
        others = [] if part.name in shards else list(_as_stored(part.otherwise, shards))
        yield from others if any(other.name in shards for other in others) else [part]
