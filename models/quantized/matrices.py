"""From the tensors of a quantized matrix to coded rows."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from greenroom.kernels.operations.codes import CodedRows, Coding, Element, ScaleType
from greenroom.models.errors import ModelError
from greenroom.models.quantized.tables import Codes, Table
from greenroom.models.shards import StoredTensor

Unpack = Callable[[Tensor], CodedRows]  # From the numbers of some outputs to their rows.

INTEGERS: dict[int, Element] = {4: "uint4", 8: "uint8"}
MIDDLES = {"uint4": 8, "uint8": 128}
SCALE_TYPES: dict[str, ScaleType] = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}


class CodedMatrix(Protocol):
    @property
    def coding(self) -> Coding: ...

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """All that it is made of, by name."""

    @property
    def codes_bytes(self) -> int:
        """The size of the buffer that `read` needs."""

    def read_order(self) -> Tensor | None:
        """The input that each column of its rows multiplies, unless that is the column's own number."""

    def read(self, buffer: mmap.mmap | None = None, wanted: Tensor | None = None) -> Unpack:
        """`wanted` is all the outputs that will be unpacked."""


@dataclass(frozen=True)
class StoredMatrix:
    element: Element
    inputs: int
    group: int
    codes: Codes
    scales: Table
    zeros: Codes | None = None
    groups_of_inputs: Table | None = None  # Act-order's g_idx.
    factor: Table | None = None  # Of all the scales.
    divisor: Table | None = None

    @property
    def coding(self) -> Coding:
        scale = SCALE_TYPES[self.scales.tensor.dtype]
        return Coding(self.element, self.group, scale, self.zeros is not None, self.groups_of_inputs is not None)

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        zeros = self.zeros.table if self.zeros else None
        tables = self.codes.table, self.scales, zeros, self.groups_of_inputs, self.factor, self.divisor
        return {table.name: table.tensor for table in tables if table}

    @property
    def codes_bytes(self) -> int:
        return self.codes.table.size_bytes

    def read_order(self) -> Tensor | None:
        if self.groups_of_inputs is None:
            return None
        groups, order = self.groups_of_inputs.read().view(-1).sort(stable=True)
        if not torch.equal(groups, torch.arange(self.inputs, dtype=groups.dtype) // self.group):
            raise ModelError(f"{self.groups_of_inputs.name} doesn't put the inputs in groups of {self.group}")
        return order

    def read(self, buffer: mmap.mmap | None = None, wanted: Tensor | None = None) -> Unpack:
        codes, order = self.codes.read(buffer, wanted), self.read_order()
        scales = _read_scales(self.scales)
        zeros = self.zeros.table.read() if self.zeros else None
        overall, factors = self.factor or self.divisor, None
        if overall:
            factors = _read_scales(overall, invert=overall is self.divisor)

        def unpack(outputs: Tensor) -> CodedRows:
            rows = self.codes.rows(codes, outputs)[:, : self.inputs]
            return CodedRows(
                rows.contiguous() if order is None else rows.gather(1, order.expand(len(rows), -1)),
                self.scales.rows(scales, outputs),
                self.zeros.rows(zeros, outputs) if self.zeros and zeros is not None else None,
                overall.rows(factors, outputs).view(-1) if overall and factors is not None else None,
            )

        return unpack


def _read_scales(table: Table, *, invert: bool = False) -> Tensor:
    stored = table.read()
    scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
    scales = 1 / scales if invert else scales
    if not all(bound.isfinite() for bound in scales.aminmax()):
        raise ModelError(f"{table.name} makes a scale that is infinite or not a number")
    return scales
