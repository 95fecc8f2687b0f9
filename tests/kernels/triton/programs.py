"""Programs of a few operations. They run on a GPU where there is one, and otherwise in Triton's interpreter."""

import torch

from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.kernels.triton.packing import pack_rows, packed_bytes
from greenroom.kernels.triton.program import Program

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.float32, HALF]


def program(rows, dtype=torch.float32, *, positions=4096, seats=0, adapters=0):
    return Program(StepLimits(rows, positions, seats=seats, adapters=adapters), DEVICE, dtype, memoryview(bytearray(8)))


def run(ops, chunks):
    return ops.launch(chunks)()


def packed(weight):
    shape = *weight.shape, str(weight.dtype).removeprefix("torch.")
    matrix = PackedMatrix(torch.empty(packed_bytes(*shape), dtype=torch.uint8, device=DEVICE), *shape)
    pack_rows(weight, matrix)
    return matrix


def placed(tensor):
    """A copy on the device."""
    return tensor.to(DEVICE, copy=True)


def computed(rows, record, dtype=torch.float32, *, start=0):
    """The result of `record(ops)` in a step of one chunk, on the host."""
    ops = program(rows, dtype)
    out = record(ops)
    run(ops, [Chunk([0] * rows, start, [], None)])
    return out[:rows].to("cpu", copy=True)


def same_bits(first, second):
    return torch.equal(*(x.cpu().contiguous().view(torch.uint8) for x in (first, second)))


def assert_close(actual, expected, roundings=1):
    """Within so many roundings to the actual's dtype at the scale of the largest value, and float32's summing."""
    tolerance = (roundings * torch.finfo(actual.dtype).eps / 2 + 2e-6) * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().float(), expected.float(), atol=tolerance, rtol=0)
