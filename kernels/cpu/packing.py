"""Writes weights in the layouts that the kernels read. Conversions are native, as torch's would start its threads."""

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.operations import PackedMatrix, WeightFormat

PRECISIONS = {
    torch.bfloat16: _native.Precision.BFLOAT16,
    torch.float16: _native.Precision.FLOAT16,
    torch.float32: _native.Precision.FLOAT32,
}
STORED_DTYPES = (torch.bfloat16, torch.float32)


def packed_bytes(outputs: int, inputs: int, format: WeightFormat) -> int:
    """The size of a packed matrix, with its padding."""
    return _native.matrix_bytes(_native.Precision[format.upper()], outputs, inputs)


def native_matrix(matrix: PackedMatrix) -> _native.Matrix:
    data, outputs, inputs, format = matrix
    require(min(outputs, inputs) > 0, "a packed matrix can't be empty")
    require(data.is_contiguous() and data.nbytes == packed_bytes(*matrix[1:]), "a packed matrix must fit its shape")
    return _native.Matrix(data.data_ptr(), _native.Precision[format.upper()], outputs, inputs)


def pack_rows(rows: Tensor, target: PackedMatrix, first_output: int = 0) -> None:
    """Packs some rows of a plain matrix. The target's padding must be zero already."""
    require(rows.is_contiguous() and rows.shape[1:] == (target.inputs,), "rows must be contiguous and fit the matrix")
    require(0 <= first_output <= target.outputs - len(rows), "rows must lie within the matrix")
    _native.pack_matrix(rows.data_ptr(), PRECISIONS[rows.dtype], len(rows), native_matrix(target), first_output)


def widen_vector(source: Tensor, target: Tensor) -> None:
    require(source.is_contiguous() and target.is_contiguous(), "vectors must be contiguous")
    require(target.dtype == torch.float32 and source.shape == target.shape, "the target is float32 of the same shape")
    _native.widen_vector(source.data_ptr(), PRECISIONS[source.dtype], source.numel(), target.data_ptr())
