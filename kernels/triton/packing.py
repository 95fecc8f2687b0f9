"""Plain weights are [outputs, inputs], row after row, as tensor cores and TMA read them. `codes.py` has the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import PackedMatrix, WeightFormat
from greenroom.kernels.operations.codes import CodedRows, Coding
from greenroom.kernels.triton.codes import Coded, Layout
from greenroom.kernels.triton.quantizing import CODINGS, quantized

DTYPES: dict[WeightFormat, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


class Matrix(NamedTuple):
    """As a launcher needs it. Its kernel takes the data, which may be too large for 32-bit offsets, and `coded`."""

    data: Tensor  # [outputs, inputs], or a coded matrix's words.
    outputs: int
    inputs: int
    coded: Coded | None = None
    order: Tensor | None = None  # Column j multiplies input order[j].


def dtype_of(format: WeightFormat) -> torch.dtype:
    require(format in DTYPES, f"{format} weights run only on the CPU: drop --quantization, or use --device cpu")
    return DTYPES[format]


def packed_bytes(outputs: int, inputs: int, format: WeightFormat) -> int:
    layout = _layout(outputs, inputs, format)
    return layout.size_words * torch.int32.itemsize if layout else outputs * inputs * dtype_of(format).itemsize


def unpacked(matrix: PackedMatrix) -> Matrix:
    """Its tensors are views."""
    data, outputs, inputs, format = matrix
    require(min(outputs, inputs) > 0, "a packed matrix can't be empty")
    require(data.is_contiguous() and data.nbytes == packed_bytes(*matrix[1:]), "a packed matrix must fit its shape")
    if layout := _layout(outputs, inputs, format):
        words = data.view(torch.int32)
        return Matrix(words, outputs, inputs, layout.coded, layout.order(words))
    return Matrix(data.view(dtype_of(format)).view(outputs, inputs), outputs, inputs)


def pack_rows(rows: Tensor | CodedRows, target: PackedMatrix, first_output: int = 0) -> None:
    """Packs some rows, from any device."""
    shape = (rows.codes if isinstance(rows, CodedRows) else rows).shape
    require(shape[1:] == (target.inputs,), "rows must fit the matrix")
    require(0 <= first_output <= target.outputs - shape[0], "rows must lie within the matrix")
    require(isinstance(rows, CodedRows) == isinstance(target.format, Coding), "rows are coded if their matrix is")
    data, layout = unpacked(target).data, _layout(*target[1:])
    if layout:
        coded = rows if isinstance(rows, CodedRows) else quantized(rows.to(data.device), layout.coding)
        layout.pack(coded, data, first_output)
    else:
        assert isinstance(rows, Tensor)
        data[first_output : first_output + len(rows)].copy_(rows)


def pack_order(order: Tensor, target: PackedMatrix) -> None:
    room = unpacked(target).order
    if room is None or not isinstance(target.format, Coding):
        raise ValueError("only a reordered matrix has an order")
    target.format.check_order(order, target.inputs)
    room.copy_(order)


def _layout(outputs: int, inputs: int, format: WeightFormat) -> Layout | None:
    coding = format if isinstance(format, Coding) else CODINGS.get(format)
    return None if coding is None else Layout(outputs, inputs, coding)
