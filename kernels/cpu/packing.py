"""Writes weights in the layouts that the kernels read. Conversions are native, as torch's would start its threads."""

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.operations import PackedMatrix, WeightFormat
from greenroom.kernels.operations.codes import CodedRows, Coding
from greenroom.messages.model import Precision

PRECISIONS = {
    torch.bfloat16: _native.Precision.BFLOAT16,
    torch.float16: _native.Precision.FLOAT16,
    torch.float32: _native.Precision.FLOAT32,
}
STORED_DTYPES = (torch.bfloat16, torch.float32)


def packed_bytes(outputs: int, inputs: int, format: WeightFormat) -> int:
    """The size of a packed matrix, with its padding."""
    if isinstance(format, Coding):
        return _native.coded_bytes(_native.coded_matrix(0, outputs, inputs, _native_coding(format, inputs, "float32")))
    return _native.matrix_bytes(_native.Precision[format.upper()], outputs, inputs)


def native_matrix(matrix: PackedMatrix, precision: Precision = "float32") -> _native.Matrix:
    """Codes have no precision of their own, so a matmul gives their inputs the program's."""
    data, outputs, inputs, format = matrix
    require(min(outputs, inputs) > 0, "a packed matrix can't be empty")
    require(data.is_contiguous() and data.nbytes == packed_bytes(*matrix[1:]), "a packed matrix must fit its shape")
    if isinstance(format, Coding):
        return _native.coded_matrix(data.data_ptr(), outputs, inputs, _native_coding(format, inputs, precision))
    return _native.Matrix(data.data_ptr(), _native.Precision[format.upper()], outputs, inputs)


def pack_rows(rows: Tensor | CodedRows, target: PackedMatrix, first_output: int = 0) -> None:
    """Packs some rows of a matrix. The target's padding must be zero already."""
    if isinstance(rows, CodedRows):
        _pack_coded(rows, target, first_output)
        return
    require(not isinstance(target.format, Coding), "a coded matrix takes coded rows")
    require(rows.is_contiguous() and rows.shape[1:] == (target.inputs,), "rows must be contiguous and fit the matrix")
    require(0 <= first_output <= target.outputs - len(rows), "rows must lie within the matrix")
    _native.pack_matrix(rows.data_ptr(), PRECISIONS[rows.dtype], len(rows), native_matrix(target), first_output)


def pack_order(order: Tensor, target: PackedMatrix) -> None:
    _coding_of(target).check_order(order, target.inputs)
    indices = np.ascontiguousarray(order.numpy(), np.int32)
    _native.pack_order(indices.ctypes.data, native_matrix(target))


def widen_vector(source: Tensor, target: Tensor) -> None:
    require(source.is_contiguous() and target.is_contiguous(), "vectors must be contiguous")
    require(target.dtype == torch.float32 and source.shape == target.shape, "the target is float32 of the same shape")
    _native.widen_vector(source.data_ptr(), PRECISIONS[source.dtype], source.numel(), target.data_ptr())


def _pack_coded(rows: CodedRows, target: PackedMatrix, first_output: int) -> None:
    rows.check(_coding_of(target), target.inputs)
    require(0 <= first_output <= target.outputs - len(rows.codes), "rows must lie within the matrix")
    codes = np.ascontiguousarray(rows.codes.numpy())
    numbers = [None if tensor is None else np.ascontiguousarray(tensor.float().numpy()) for tensor in rows[1:]]
    addresses = (0 if array is None else array.ctypes.data for array in (codes, *numbers))
    _native.pack_coded(_native.CodedRows(len(codes), *addresses), native_matrix(target), first_output)


def _coding_of(matrix: PackedMatrix) -> Coding:
    if not isinstance(matrix.format, Coding):
        raise ValueError(f"a matrix of {matrix.format} has no codes")
    return matrix.format


def _native_coding(coding: Coding, inputs: int, precision: Precision) -> _native.Coding:
    coding.check(inputs)
    element, scale = _native.Element[coding.element.upper()], _native.ScaleType[coding.scale.upper()]
    group = min(coding.group, inputs)
    return _native.Coding(element, group, scale, coding.zero_points, coding.reordered, precision == "bfloat16")
