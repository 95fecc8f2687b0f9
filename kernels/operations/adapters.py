"""LoRA adapters. To a device, one is a set of low-rank changes to matrices.

A model knows nothing of them. Whatever multiplies by a matrix (`matmul`, `sample`, `route`, `mix` and `project_heads`,
but not `embed`) adds the patches that each row's adapter has for it. A row's bits depend on its own adapter alone, and
a row with none has the bits that it has in a program with no slots.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations.tensors import PackedMatrix
from greenroom.messages.model import Precision


class Patch(NamedTuple):
    """The matrix's rows from `first_output` on gain `scale * up @ down`. Both are contiguous float32 on the host.

    In the weight of `project_heads`, a patch lies within one head's rows.
    """

    matrix: PackedMatrix  # It is known by the address of its data. Each expert has its own.
    down: Tensor  # [rank, the matrix's inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    first_output: int = 0

    @property
    def end_output(self) -> int:
        return self.first_output + len(self.up)


def in_order(patches: Sequence[Patch]) -> list[Patch]:
    """By matrix and then by output. Raises `ValueError` if one doesn't fit its matrix, or if two overlap."""
    for patch in patches:
        matrix, down, up, _, first_output = patch
        plain = all(x.dtype == torch.float32 and x.dim() == 2 and x.is_contiguous() and x.numel() for x in (down, up))
        require(plain, "a patch's factors are contiguous float32 matrices")
        require(down.shape == (up.shape[1], matrix.inputs), "a patch's factors must fit each other and the inputs")
        require(first_output >= 0 and patch.end_output <= matrix.outputs, "a patch must lie within its matrix")
    ordered = sorted(patches, key=lambda patch: (patch.matrix.data.data_ptr(), patch.first_output))
    for one, other in pairwise(ordered):
        apart = one.matrix.data.data_ptr() != other.matrix.data.data_ptr() or one.end_output <= other.first_output
        require(apart, "two patches can't change the same outputs")
    return ordered


class PackedAdapter(Protocol):
    """In the layout that its device reads fastest. It fits only the program that packed it."""

    @property
    def size_bytes(self) -> int: ...


class AdapterSlots(Protocol):
    """There are `StepLimits.adapters` of them, and `Chunk.adapter` names one."""

    def pack(self, patches: Sequence[Patch], precision: Precision) -> PackedAdapter:
        """Any thread may call it, during a step too. Raises `ValueError` for patches that the device can't apply."""

    def place(self, slot: int, adapter: PackedAdapter | None) -> None:
        """Is quick, and is called between launches. It holds for the steps that are launched after it."""
