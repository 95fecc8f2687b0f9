"""The inner loop of every matmul: a tile of `x @ weight.T`, with the inputs walked in order into one float32 sum."""

import triton
import triton.language as tl

from greenroom.kernels.triton.expansion import expanded, row_scales


@triton.jit
def product(
    x_rows, live, weight, coded, output, inputs, INPUTS: tl.constexpr, SWAPPED: tl.constexpr, RAGGED: tl.constexpr
):
    """[row, output]. `x_rows` is a column of the rows' addresses, of which only the `live` are read."""
    CODED: tl.constexpr = weight.dtype.element_ty.is_int()  # Triton 3.6 can't compare such a tuple with None.
    total = _zeros(x_rows.shape[0], output.shape[0], SWAPPED)
    column = tl.arange(0, INPUTS)[None, :]
    x_at, weight_at = x_rows + column, weight + output.to(tl.int64)[:, None] * inputs + column
    for first in range(0, inputs, INPUTS):
        inside = column < inputs - first
        left = tl.load(x_at + first, live & inside if RAGGED else live, 0.0)
        if CODED:
            right = expanded(weight, coded, output, first, INPUTS, RAGGED, left.dtype)
        else:
            right = tl.load(weight_at + first, inside, 0.0) if RAGGED else tl.load(weight_at + first)
        total = _added(total, left, right, SWAPPED)
    total = total.T if SWAPPED else total
    if CODED:
        total *= row_scales(weight, coded, output)[None, :]
    return total


@triton.jit
def product_by_tma(x, weight, first_row, first_output, inputs, SWAPPED: tl.constexpr):
    """The same, for plain operands behind descriptors."""
    total = _zeros(x.block_shape[0], weight.block_shape[0], SWAPPED)
    for first in range(0, inputs, x.block_shape[1]):
        total = _added(total, x.load([first_row, first]), weight.load([first_output, first]), SWAPPED)
    return total.T if SWAPPED else total


@triton.jit
def _zeros(ROWS: tl.constexpr, OUTPUTS: tl.constexpr, SWAPPED: tl.constexpr):
    return tl.zeros((OUTPUTS, ROWS) if SWAPPED else (ROWS, OUTPUTS), tl.float32)


@triton.jit
def _added(total, left, right, SWAPPED: tl.constexpr):
    if SWAPPED:
        total = tl.dot(right, left.to(right.dtype).T, total, input_precision="ieee")
    else:
        total = tl.dot(left.to(right.dtype), right.T, total, input_precision="ieee")
    return total
