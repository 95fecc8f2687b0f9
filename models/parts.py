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
class Layout:
    """A view that only moves whole outputs about. Unlike any other, it can be done to a quantized matrix's codes."""

    reorder: View | None = None  # Permutes the first dimension of any tensor.
    transposed: bool = False  # Whether the tensor is stored as [input, output].

    def __call__(self, stored: Tensor) -> Tensor:
        if self.transposed:
            return transposed(stored, self.order(stored.shape[1]).argsort() if self.reorder else None)
        return self.reorder(stored) if self.reorder else stored

    def order(self, outputs: int) -> Tensor:
        """Which stored output each row is."""
        return self.reorder(torch.arange(outputs)) if self.reorder else torch.arange(outputs)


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
    dtypes: tuple[str, ...] = ("BF16", "F16", "F32")  # What it may be stored as, in safetensors' spelling.

    @property
    def selected_shape(self) -> tuple[int, ...]:
        return self.shape if self.index is None else self.shape[1:]

    @property
    def layout(self) -> Layout | None:
        """None if the view does more than a layout can."""
        if self.view is None or self.view is transposed:
            return Layout(transposed=self.view is transposed)
        return self.view if isinstance(self.view, Layout) else None

    @property
    def outputs_and_inputs(self) -> tuple[int, int]:
        """Of a stored matrix."""
        rows, columns = self.selected_shape
        return (columns, rows) if self.layout and self.layout.transposed else (rows, columns)

    def count_rows(self, row_elements: int) -> int:
        return math.prod(self.selected_shape) // row_elements if self.rows is None else self.rows


def scratch(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Room for a view's copy. It is mapped apart, since a thread's heap would keep several after they are freed."""
    room = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return torch.frombuffer(room, dtype=dtype).view(shape)


def transposed(matrix: Tensor, places: Tensor | None = None) -> Tensor:
    """`places` is the row that each column becomes.

    A compact strip of columns at a time stays in cache, which makes this a few times faster than one copy.
    """
    out = scratch(matrix.shape[::-1], matrix.dtype)
    room = scratch((len(matrix) * min(STRIP_COLUMNS, len(out)),), matrix.dtype)
    for first in range(0, len(out), STRIP_COLUMNS):
        columns = slice(first, first + STRIP_COLUMNS)
        strip = room[: matrix[:, columns].numel()].view(len(matrix), -1).copy_(matrix[:, columns]).T
        if places is None:
            out[columns] = strip
        else:
            out.index_copy_(0, places[columns], strip)
    return out


def plus_one(tensor: Tensor) -> Tensor:
    return tensor + 1
