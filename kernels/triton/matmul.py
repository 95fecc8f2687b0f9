"""`x @ weight.T`, with the inputs walked in order into one float32 accumulator."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.triton.functions import tanh
from greenroom.kernels.triton.recorder import Activations, Recorder
from greenroom.kernels.triton.sizes import Size
from greenroom.kernels.triton.tiles import Tile, tile_for

_BAND = tl.constexpr(8)  # Neighbouring programs cover so many tiles of rows, to share weights through the L2 cache.


def matmul(recorder: Recorder, x: Tensor, weight: PackedMatrix, bias: Tensor | None, out: Tensor, *, add: bool) -> None:
    rows = recorder.rows_of(x)
    operands = (
        recorder.activations(x, rows, weight.inputs),
        recorder.matrix(weight),
        recorder.vector(bias, weight.outputs),
        recorder.activations(out, rows, weight.outputs),
    )
    for size in recorder.sizes:
        matmul_in(recorder, size, range(size.of(rows)), *operands, add=add)


def matmul_in(
    recorder: Recorder,
    size: Size,
    rows: range,
    x: Activations,
    weight: Tensor,
    bias: Tensor | None,
    out: Activations,
    *,
    add: bool = False,
    softcap: float | None = None,
    tile: Tile | None = None,
) -> None:
    """Multiplies those of x's `rows` that the step has. The first of them goes to the first row of `out`."""
    outputs, inputs = weight.shape
    source = recorder.unleased(x.data)[rows.start :]
    starts = source.data_ptr(), weight.data_ptr(), x.stride * source.itemsize, inputs * weight.itemsize
    aligned = source.dtype == weight.dtype and not any(start % 16 for start in starts)
    if tile is None:
        tile = tile_for(len(rows), outputs, weight.itemsize, recorder.chip, aligned=aligned)
        if out.data.itemsize > weight.itemsize:  # Float32 results wouldn't fit in shared memory beside the next loads.
            tile = tile._replace(persistent=False)
    programs = triton.cdiv(len(rows), tile.rows) * triton.cdiv(outputs, tile.outputs)
    recorder.launch_in(
        size,
        _matmul,
        (min(programs, recorder.chip.processors) if tile.persistent else programs,),
        TensorDescriptor.from_tensor(source, [tile.rows, tile.inputs]) if tile.tma else source,
        TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs]) if tile.tma else weight,
        bias,
        out,
        x.stride,
        rows.start,
        len(rows),
        outputs,
        inputs,
        softcap,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        SWAPPED=tile.swapped,
        TMA=tile.tma,
        PERSISTENT=tile.persistent,
        RAGGED=inputs % tile.inputs > 0,
        ADD=add,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["first_row", "room"])
def _matmul(
    x, weight, bias, out, x_stride, first_row, room, outputs, inputs, softcap,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SWAPPED: tl.constexpr, TMA: tl.constexpr,
    PERSISTENT: tl.constexpr, RAGGED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.load(out.rows) - first_row, room)
    across = (outputs + OUTPUTS - 1) // OUTPUTS
    if PERSISTENT:
        down = (tl.maximum(rows, 0) + ROWS - 1) // ROWS
        for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
            row, output = _corner(index, down, across, ROWS, OUTPUTS)
            product = _product(
                x, weight, x_stride, row, output, rows, outputs, inputs, ROWS, OUTPUTS, INPUTS, SWAPPED, TMA, RAGGED
            )
            _store(product, bias, out, row, output, rows, outputs, softcap, ROWS, OUTPUTS, SWAPPED, ADD)
    else:
        row, output = _corner(tl.program_id(0), (room + ROWS - 1) // ROWS, across, ROWS, OUTPUTS)
        if row < rows:
            product = _product(
                x, weight, x_stride, row, output, rows, outputs, inputs, ROWS, OUTPUTS, INPUTS, SWAPPED, TMA, RAGGED
            )
            _store(product, bias, out, row, output, rows, outputs, softcap, ROWS, OUTPUTS, SWAPPED, ADD)


@triton.jit
def _corner(index, down, across, ROWS: tl.constexpr, OUTPUTS: tl.constexpr):
    """A tile's first row and first output."""
    top, within = index // (across * _BAND) * _BAND, index % (across * _BAND)
    height = tl.minimum(down - top, _BAND)
    return (top + within % height) * ROWS, within // height * OUTPUTS


@triton.jit
def _product(
    x, weight, x_stride, first_row, first_output, rows, outputs, inputs,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SWAPPED: tl.constexpr, TMA: tl.constexpr,
    RAGGED: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((OUTPUTS, ROWS) if SWAPPED else (ROWS, OUTPUTS), tl.float32)
    if not TMA:
        row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, INPUTS)[None, :]
        # Outputs past the last are never stored, so they may repeat it and need no mask.
        output = tl.minimum(first_output + tl.arange(0, OUTPUTS), outputs - 1).to(tl.int64)[:, None]
        x_at, weight_at = x + row * x_stride + column, weight + output * inputs + column
    for first in range(0, inputs, INPUTS):
        if TMA:
            left, right = x.load([first_row, first]), weight.load([first_output, first])
        elif RAGGED:
            inside = column < inputs - first
            left, right = tl.load(x_at + first, (row < rows) & inside, 0.0), tl.load(weight_at + first, inside, 0.0)
        else:
            left, right = tl.load(x_at + first, row < rows, 0.0), tl.load(weight_at + first)
        if SWAPPED:
            total = tl.dot(right, left.to(right.dtype).T, total, input_precision="ieee")
        else:
            total = tl.dot(left.to(right.dtype), right.T, total, input_precision="ieee")
    return total


@triton.jit
def _store(
    product, bias, out, first_row, first_output, rows, outputs, softcap,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, SWAPPED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    row = tl.expand_dims(first_row + tl.arange(0, ROWS), 0 if SWAPPED else 1)
    output = tl.expand_dims(first_output + tl.arange(0, OUTPUTS), 1 if SWAPPED else 0)
    at, inside = out.data + row * out.stride + output, (row < rows) & (output < outputs)
    if bias is not None:
        product += tl.load(bias + output, output < outputs, 0.0)
    if softcap is not None:
        product = softcap * tanh(product / softcap)
    if ADD:
        product += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, product, inside)
