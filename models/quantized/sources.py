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
    """A quantized matrix and where it goes. It is a single piece: its codes are read, and then unpacked by rows."""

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
        if self._kept():
            yield self

    def copy(self, buffer: mmap.mmap) -> None:
        coding, (_, place) = self.weight.format, self._kept()[0]  # What is kept of one part lies together.
        if isinstance(coding, Coding) and coding.reordered and place == 0:
            order = self.matrix.read_order()
            self.weight.fill_order(torch.arange(self.weight.row_elements) if order is None else order)
        for rows in self._coded(buffer, coding) if isinstance(coding, Coding) else self._expanded(buffer):
            self.weight.fill(rows, place)
            place += len(rows.codes if isinstance(rows, CodedRows) else rows)

    def _coded(self, buffer: mmap.mmap, coding: Coding) -> Iterator[CodedRows]:
        """Among experts with zero points, one may happen to need none."""
        for rows in self._unpacked(buffer, self._kept_outputs(), CODES_AT_ONCE):
            lacks_zeros = coding.zero_points and rows.zeros is None
            yield rows._replace(zeros=torch.full_like(rows.scales, MIDDLES[coding.element])) if lacks_zeros else rows

    def _expanded(self, buffer: mmap.mmap) -> Iterator[Tensor]:
        view, order = None if self.part.layout else self.part.view, self.matrix.read_order()
        outputs = torch.arange(self.part.selected_shape[0]) if view else self._kept_outputs()
        pieces = (dequantize(x, self.matrix.coding, order) for x in self._unpacked(buffer, outputs, VALUES_AT_ONCE))
        if view is None:
            yield from pieces
            return
        whole, first_row = scratch(self.part.selected_shape, torch.float32), 0
        for rows in pieces:
            whole[first_row : first_row + len(rows)] = rows
            first_row += len(rows)
        viewed = view(whole).reshape(-1, self.weight.row_elements)
        yield from (viewed[kept].contiguous() for kept, _ in self._kept())

    def _unpacked(self, buffer: mmap.mmap, outputs: Tensor, elements_at_once: int) -> Iterator[CodedRows]:
        step = max(1, elements_at_once // self.part.outputs_and_inputs[1])
        return map(self.matrix.read(buffer, outputs), torch.split(outputs, step))

    def _kept(self) -> list[tuple[slice, int]]:
        return list(self.weight.kept(self.first_row, self.part.count_rows(self.weight.row_elements)))

    def _kept_outputs(self) -> Tensor:
        """The stored matrix's, in the weight's order."""
        assert self.part.layout
        order = self.part.layout.order(self.part.outputs_and_inputs[0])
        return torch.cat([order[kept] for kept, _ in self._kept()])
