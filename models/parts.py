"""How a weight's rows are found in a checkpoint."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

View = Callable[[Tensor], Tensor]

STRIP_COLUMNS = 256


@dataclass(frozen=True)
class Part:
    """A checkpoint's tensor, as some rows of a weight. A vector's rows are its elements.

    `view` gets the tensor, or its slice at `index`, and may rearrange it, drop some of it or change its values. A
    matrix's view gets the stored dtype, and a vector's gets float32. The result is reshaped to the weight's rows.
    """

    name: str
    shape: tuple[int, ...]  # As stored.
    index: int | None = None  # Into the first dimension, such as one of the fused experts.
    view: View | None = None
    rows: int | None = None  # How many it fills. Needed only if the view changes the number of elements.
    otherwise: tuple["Part", ...] = ()  # What fills the same rows in a checkpoint that lacks this tensor.

    @property
    def selected_shape(self) -> tuple[int, ...]:
        return self.shape if self.index is None else self.shape[1:]

    def count_rows(self, row_elements: int) -> int:
        return math.prod(self.selected_shape) // row_elements if self.rows is None else self.rows


def scratch(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Room for a view's copy. It is mapped apart, since a thread's heap would keep several after they are freed."""
    room = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return torch.frombuffer(room, dtype=dtype).view(shape)


def transposed(matrix: Tensor, out: Tensor | None = None) -> Tensor:
    """A compact strip of columns at a time stays in cache, which makes this a few times faster than one copy."""
    out = scratch(matrix.shape[::-1], matrix.dtype) if out is None else out
    room = scratch((len(matrix) * STRIP_COLUMNS,), matrix.dtype)
    for first in range(0, len(out), STRIP_COLUMNS):
        strip = matrix[:, first : first + STRIP_COLUMNS]
        out[first : first + STRIP_COLUMNS] = room[: strip.numel()].view(strip.shape).copy_(strip).T
    return out


def plus_one(tensor: Tensor) -> Tensor:
    return tensor + 1
