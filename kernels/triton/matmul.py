"""`x @ weight.T`, in tiles."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.triton.functions import tanh
from greenroom.kernels.triton.ordering import ordered_for
from greenroom.kernels.triton.packing import Matrix
from greenroom.kernels.triton.product import product, product_by_tma
from greenroom.kernels.triton.recorder import Activations, Recorder
from greenroom.kernels.triton.sizes import Size
from greenroom.kernels.triton.tiles import Tile, tile_for_matrix

_BAND = tl.constexpr(8)  # Neighbouring programs cover so many tiles of rows, to share weights through the L2 cache.


def matmul(recorder: Recorder, x: Tensor, weight: PackedMatrix, bias: Tensor | None, out: Tensor, *, add: bool) -> None:
    rows, matrix = recorder.rows_of(x), recorder.matrix(weight)
    operands = (
        ordered_for(recorder, x, rows, matrix),
        matrix,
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
    weight: Matrix,
    bias: Tensor | None,
    out: Activations,
    *,
    add: bool = False,
    softcap: float | None = None,
    tile: Tile | None = None,
) -> None:
    """Multiplies those of x's `rows` that the step has. The first of them goes to the first row of `out`.

    `x` is in the weight's order already.
    """
    data, outputs, inputs, coded, _ = weight
    source = recorder.unleased(x.data)[rows.start :]
    starts = source.data_ptr(), data.data_ptr(), x.stride * source.itemsize, inputs * data.itemsize
    aligned = source.dtype == data.dtype and not any(start % 16 for start in starts)
    if tile is None:
        tile = tile_for_matrix(len(rows), outputs, weight, source.itemsize, recorder.chip, aligned=aligned)
        if out.data.itemsize > data.itemsize:  # Float32 results wouldn't fit in shared memory beside the next loads.
            tile = tile._replace(persistent=False)
    programs = triton.cdiv(len(rows), tile.rows) * triton.cdiv(outputs, tile.outputs)
    recorder.launch_in(
        size,
        _matmul,
        (min(programs, recorder.chip.processors) if tile.persistent else programs,),
        TensorDescriptor.from_tensor(source, [tile.rows, tile.inputs]) if tile.tma else source,
        TensorDescriptor.from_tensor(data, [tile.outputs, tile.inputs]) if tile.tma else data,
        coded,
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
        **tile.compiler_options(recorder.chip),
    )


@triton.jit(do_not_specialize=["first_row", "room"])
def _matmul(
    x, weight, coded, bias, out, x_stride, first_row, room, outputs, inputs, softcap,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SWAPPED: tl.constexpr, TMA: tl.constexpr,
    PERSISTENT: tl.constexpr, RAGGED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.load(out.rows) - first_row, room)
    across = (outputs + OUTPUTS - 1) // OUTPUTS
    if PERSISTENT:
        down = (tl.maximum(rows, 0) + ROWS - 1) // ROWS
        for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
            row, output = _corner(index, down, across, ROWS, OUTPUTS)
            total = _tile(
                x, weight, coded, x_stride, row, output, rows, outputs, inputs,
                ROWS, OUTPUTS, INPUTS, SWAPPED, TMA, RAGGED,
            )  # fmt: skip
            _store(total, bias, out, row, output, rows, outputs, softcap, ADD)
    else:
        row, output = _corner(tl.program_id(0), (room + ROWS - 1) // ROWS, across, ROWS, OUTPUTS)
        if row < rows:
            total = _tile(
                x, weight, coded, x_stride, row, output, rows, outputs, inputs,
                ROWS, OUTPUTS, INPUTS, SWAPPED, TMA, RAGGED,
            )  # fmt: skip
            _store(total, bias, out, row, output, rows, outputs, softcap, ADD)


@triton.jit
def _corner(index, down, across, ROWS: tl.constexpr, OUTPUTS: tl.constexpr):
    """A tile's first row and first output."""
    top, within = index // (across * _BAND) * _BAND, index % (across * _BAND)
    height = tl.minimum(down - top, _BAND)
    return (top + within % height) * ROWS, within // height * OUTPUTS


@triton.jit
def _tile(
    x, weight, coded, x_stride, first_row, first_output, rows, outputs, inputs,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SWAPPED: tl.constexpr, TMA: tl.constexpr,
    RAGGED: tl.constexpr,
):  # fmt: skip
    if TMA:
        total = product_by_tma(x, weight, first_row, first_output, inputs, SWAPPED)
    else:
        row = first_row + tl.arange(0, ROWS)[:, None]
        # Outputs past the last are never stored, so they may repeat it and need no mask.
        output = tl.minimum(first_output + tl.arange(0, OUTPUTS), outputs - 1)
        total = product(x + row * x_stride, row < rows, weight, coded, output, inputs, INPUTS, SWAPPED, RAGGED)
    return total


@triton.jit
def _store(total, bias, out, first_row, first_output, rows, outputs, softcap, ADD: tl.constexpr):
    row = first_row + tl.arange(0, total.shape[0])[:, None]
    output = first_output + tl.arange(0, total.shape[1])[None, :]
    at, inside = out.data + row * out.stride + output, (row < rows) & (output < outputs)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0)
    if softcap is not None:
        total = softcap * tanh(total / softcap)
    if ADD:
        total += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, total, inside)
