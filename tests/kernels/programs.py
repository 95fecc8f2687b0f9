"""Programs of a few operations, over plain tensors."""

import torch

from greenroom.kernels.cpu.packing import pack_rows, packed_bytes
from greenroom.kernels.cpu.program import Program
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.step import Chunk


def program(path, rows, threads=2, precision="float32"):
    return Program(path, StepLimits(tokens=rows, positions=1 << 20), threads, memoryview(bytearray(8)), precision)


def packed(weight, format=None):
    shape = *weight.shape, format or str(weight.dtype).removeprefix("torch.")
    matrix = PackedMatrix(torch.zeros(packed_bytes(*shape), dtype=torch.uint8), *shape)
    pack_rows(weight.contiguous(), matrix)
    return matrix


def computed(path, rows, record, threads=2, precision="float32"):
    """The result of `record(ops)` in a step of so many rows."""
    ops = program(path, rows, threads, precision)
    out = record(ops)
    ops.run([Chunk([0] * rows, 0, [], None)])
    return out[:rows].clone()


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.int32), second.contiguous().view(torch.int32))
