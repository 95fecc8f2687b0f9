"""Weights are plain matrices of [outputs, inputs], row after row, as both tensor cores and TMA read them."""

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import PackedMatrix, WeightFormat

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def dtype_of(format: WeightFormat) -> torch.dtype:
    require(format in DTYPES, f"{format} weights run only on the CPU: drop --quantization, or use --device cpu")
    return DTYPES[format]


def packed_bytes(outputs: int, inputs: int, format: WeightFormat) -> int:
    return outputs * inputs * dtype_of(format).itemsize


def unpacked(matrix: PackedMatrix) -> Tensor:
    """A view of [outputs, inputs]."""
    data, outputs, inputs, format = matrix
    require(min(outputs, inputs) > 0, "a packed matrix can't be empty")
    require(data.is_contiguous() and data.nbytes == packed_bytes(*matrix[1:]), "a packed matrix must fit its shape")
    return data.view(dtype_of(format)).view(outputs, inputs)


def pack_rows(rows: Tensor, target: PackedMatrix, first_output: int = 0) -> None:
    """Packs some rows of a plain matrix, from any device."""
    require(rows.shape[1:] == (target.inputs,), "rows must fit the matrix")
    require(0 <= first_output <= target.outputs - len(rows), "rows must lie within the matrix")
    unpacked(target)[first_output : first_output + len(rows)].copy_(rows)
