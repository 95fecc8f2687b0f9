"""Operations at real models' shapes, for scripts/compile-gpu-kernels. It calls each `record...(ops)` in this package.

Nothing is run, so weights and pages are memory that is never touched. A module may name the `RANK` that records it.
"""

import mmap

import torch

from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.operations.kv_codes import vector_bytes
from greenroom.kernels.triton.packing import packed_bytes
from greenroom.messages.model import PAGE_TOKENS

_MAP_NORESERVE = 0x4000


def untouched(*shape, dtype=torch.float32):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, flags)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def matrix(ops, outputs, inputs, format=None):
    shape = outputs, inputs, format or str(ops.recorder.dtype).removeprefix("torch.")
    return PackedMatrix(untouched(packed_bytes(*shape), dtype=torch.uint8), *shape)


def pages(ops, coding, widths, *heads):
    elements = PAGE_TOKENS * sum(vector_bytes(coding, dims) if coding else dims for dims in widths)
    return untouched(64, *heads, elements, dtype=torch.uint8 if coding else ops.recorder.dtype)


def activations(ops, width):
    return untouched(ops.recorder.limits.tokens, width, dtype=ops.recorder.dtype)
