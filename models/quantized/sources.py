"""Copies a quantized matrix into the arena."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.operations.codes import CodedRows, Coding
from greenroom.kernels.reference.codes import dequantize
from greenroom.models.parts import Part, scratch
from greenroom.models.quantized.matrices import MIDDLES, CodedMatrix
from greenroom.models.shards import StoredTensor
from greenroom.models.weights import Matrix

CODES_AT_ONCE = 1 << 18  # Few enough to be still in cache when they are packed.
VALUES_AT_ONCE = 1 << 17
WORKING_BYTES = 16 * CODES_AT_ONCE  # What either number needs on its way.


class CodedSource(NamedTuple):
    """A quantized matrix and where it goes. It is a single piece: its codes are read whole, and unpacked by rows."""

    part: Part
    matrix: CodedMatrix
    weight: Matrix
    first_row: int

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self.matrix.tensors

    @property
    def size_bytes(self) -> int:
        rows, columns = self.part.selected_shape
        return self.matrix.codes_bytes + WORKING_BYTES + (0 if self.part.layout else 4 * rows * columns)

    def pieces(self) -> Iterator["CodedSource"]:
        yield self

    def copy(self, buffer: mmap.mmap) -> None:
        coding, first_row = self.weight.format, self.first_row
        if isinstance(coding, Coding) and coding.reordered and first_row == 0:
            order = self.matrix.read_order()
            self.weight.fill_order(torch.arange(self.weight.row_elements) if order is None else order)
        for rows in self._coded(buffer, coding) if isinstance(coding, Coding) else self._expanded(buffer):
            self.weight.fill(rows, first_row)
            first_row += len(rows.codes if isinstance(rows, CodedRows) else rows)

    def _coded(self, buffer: mmap.mmap, coding: Coding) -> Iterator[CodedRows]:
        """Among experts with zero points, one may happen to need none."""
        for rows in map(self.matrix.read(buffer), self._outputs(CODES_AT_ONCE)):
            lacks_zeros = coding.zero_points and rows.zeros is None
            yield rows._replace(zeros=torch.full_like(rows.scales, MIDDLES[coding.element])) if lacks_zeros else rows

    def _expanded(self, buffer: mmap.mmap) -> Iterator[Tensor]:
        unpack, order = self.matrix.read(buffer), self.matrix.read_order()
        pieces = (dequantize(unpack(outputs), self.matrix.coding, order) for outputs in self._outputs(VALUES_AT_ONCE))
        if self.part.layout or not self.part.view:
            yield from pieces
            return
        whole, first_row = scratch(self.part.selected_shape, torch.float32), 0
        for rows in pieces:
            whole[first_row : first_row + len(rows)] = rows
            first_row += len(rows)
        yield self.part.view(whole).reshape(-1, self.weight.row_elements).contiguous()

    def _outputs(self, elements_at_once: int) -> tuple[Tensor, ...]:
        """The stored matrix's outputs, in the weight's order, a few at a time."""
        outputs, inputs = self.part.outputs_and_inputs
        order = self.part.layout.order(outputs) if self.part.layout else torch.arange(outputs)
        return torch.split(order, max(1, elements_at_once // inputs))
