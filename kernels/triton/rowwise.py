"""Operations in which a row of the result depends on one row of each input."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import Activation, PackedMatrix
from greenroom.kernels.triton.codes import Coded
from greenroom.kernels.triton.expansion import expanded, row_scales
from greenroom.kernels.triton.functions import activation
from greenroom.kernels.triton.recorder import Activations, Kernel, Recorder
from greenroom.kernels.triton.sizes import Rows

_BLOCK_ELEMENTS = 1024


def embed(recorder: Recorder, table: PackedMatrix, indices: Tensor, scale: float) -> Tensor:
    data, _, width, coded, order = recorder.matrix(table)
    if coded is None:
        return gather(recorder, data, indices, Rows.TOKENS, scale)
    out, picks = recorder.new(Rows.TOKENS, width), recorder.inputs.seat_picks
    _launch_blocks(
        recorder, _gather_coded, out, data, coded, order, indices, picks, float(scale), least=coded.line_inputs.value
    )
    return out


def gather(recorder: Recorder, source: Tensor, indices: Tensor, rows: Rows, scale: float = 1.0) -> Tensor:
    """A negative index stands for the token that seat -1 - index picked last."""
    out = recorder.new(rows, source.shape[1])
    _launch_blocks(recorder, _gather, out, source, source.stride(0), indices, recorder.inputs.seat_picks, float(scale))
    return out


def activate(recorder: Recorder, x: Tensor, kind: Activation, times: Tensor | None) -> Tensor:
    rows, width = recorder.rows_of(x), x.shape[-1]
    factors = None if times is None else recorder.activations(times, rows, width)
    out = recorder.new(rows, width)
    _launch_blocks(recorder, _activate, out, recorder.activations(x, rows), factors, KIND=kind)
    return out


def combine(recorder: Recorder, x: Tensor, y: Tensor | float, *, multiply: bool, out: Tensor | None = None) -> Tensor:
    y = y if isinstance(y, Tensor) else torch.tensor([y], dtype=torch.float32)
    rows, width = recorder.rows_of(x), x.shape[-1]
    require(y.shape[-1] in (1, width), f"expected rows of 1 or {width}, not of {y.shape[-1]}")
    other = (recorder.vector(y, len(y)), 0) if y.dim() == 1 else recorder.activations(y, rows)[:2]
    out = recorder.new(rows, width) if out is None else out
    x_rows = recorder.activations(x, rows)
    _launch_blocks(recorder, _combine, out, x_rows, *other, SPREAD=y.shape[-1] < width, MULTIPLY=multiply)
    return out


def concatenate(recorder: Recorder, parts: Sequence[Tensor]) -> Tensor:
    widths = [part.shape[-1] for part in parts]
    out = recorder.new(recorder.rows_of(parts[0]), sum(widths))
    for part, columns in zip(parts, out.split_with_sizes(widths, dim=1), strict=True):
        combine(recorder, part, 1.0, multiply=True, out=columns)
    return out


def scale_by_position(recorder: Recorder, x: Tensor, period: int, factor: float) -> Tensor:
    require(period > 0, "a period must be positive")
    out = recorder.new(Rows.TOKENS, x.shape[-1])
    positions = recorder.inputs.positions
    _launch_blocks(recorder, _scale_by_position, out, recorder.tokens(x), positions, period, float(factor))
    return out


def norm(
    recorder: Recorder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    span: int,
    add_to: Tensor | None,
    *,
    centered: bool,
) -> Tensor:
    """The order of a sum follows the block's shape and its warps, so both depend on the span alone."""
    rows, width = recorder.rows_of(x), x.shape[-1]
    require(span > 0 and width % span == 0, "a row must hold whole spans")
    weight_size = span if weight is None or len(weight) == span else width
    out = recorder.new(rows, width) if add_to is None else add_to
    columns = triton.next_power_of_2(span)
    spans = max(1, _BLOCK_ELEMENTS // columns)
    recorder.launch(
        _norm,
        lambda size: (triton.cdiv(size.of(rows) * (width // span), spans),),
        recorder.activations(out, rows, width),
        recorder.activations(x, rows),
        recorder.vector(weight, weight_size),
        recorder.vector(bias, weight_size),
        float(epsilon),
        SPAN=span,
        ROW_SPANS=width // span,
        WEIGHT_SPANS=weight_size // span,
        SPANS=spans,
        COLUMNS=columns,
        CENTERED=centered,
        ADD=add_to is not None,
        num_warps=min(16, max(4, columns // 512)),
    )
    return out


def _launch_blocks(
    recorder: Recorder,
    kernel: Kernel,
    out: Tensor,
    *arguments: Activations | Coded | Tensor | float | None,
    least: int = 1,
    **options: object,
) -> None:
    """Covers `out` with blocks of at `least` so many columns, for a kernel that starts with `_block`."""
    rows, width = recorder.rows_of(out), out.shape[1]
    columns = min(_BLOCK_ELEMENTS, triton.next_power_of_2(max(width, least)))
    height = _BLOCK_ELEMENTS // columns
    recorder.launch(
        kernel,
        lambda size: (triton.cdiv(size.of(rows), height), triton.cdiv(width, columns)),
        recorder.activations(out, rows),
        width,
        *arguments,
        ROWS=height,
        COLUMNS=columns,
        **options,
    )


@triton.jit
def _block(out, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, and which of its rows and elements the step has."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < tl.load(out.rows)
    return row, column, live, live & (column < width)


@triton.jit
def _gather(out, width, source, source_stride, indices, seat_picks, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live, inside = _block(out, width, ROWS, COLUMNS)
    index = _index(indices + row, live, seat_picks)
    value = tl.load(source + index * source_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out.data + row * out.stride + column, value * scale, inside)


@triton.jit
def _gather_coded(
    out, width, words, coded, order, indices, seat_picks, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, live, inside = _block(out, width, ROWS, COLUMNS)
    index = tl.reshape(_index(indices + row, live, seat_picks), (ROWS,))
    value = expanded(words, coded, index, tl.program_id(1) * COLUMNS, COLUMNS, True, tl.float32)
    value *= row_scales(words, coded, index)[:, None]
    place = column if order is None else tl.load(order + column, column < width, 0)
    tl.store(out.data + row * out.stride + place, value * scale, inside)


@triton.jit
def _index(at, live, seat_picks):
    index = tl.load(at, live, 0)
    return tl.where(index < 0, tl.load(seat_picks + (-1 - index), index < 0, 0), index).to(tl.int64)


@triton.jit
def _activate(out, width, x, times, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, _, inside = _block(out, width, ROWS, COLUMNS)
    value = activation(tl.load(x.data + row * x.stride + column, inside, 0.0).to(tl.float32), KIND)
    if times is not None:
        value *= tl.load(times.data + row * times.stride + column, inside, 0.0).to(tl.float32)
    tl.store(out.data + row * out.stride + column, value, inside)


@triton.jit
def _combine(
    out, width, x, y, y_stride, SPREAD: tl.constexpr, MULTIPLY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, live, inside = _block(out, width, ROWS, COLUMNS)
    left = tl.load(x.data + row * x.stride + column, inside, 0.0).to(tl.float32)
    if SPREAD:
        right = tl.load(y + row * y_stride, live, 0.0).to(tl.float32)
    else:
        right = tl.load(y + row * y_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out.data + row * out.stride + column, left * right if MULTIPLY else left + right, inside)


@triton.jit
def _scale_by_position(out, width, x, positions, period, factor, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live, inside = _block(out, width, ROWS, COLUMNS)
    periods = (tl.load(positions + row, live, 0) + 1) // period
    value = tl.load(x.data + row * x.stride + column, inside, 0.0).to(tl.float32)
    tl.store(out.data + row * out.stride + column, value * (1 + factor * tl.log(periods.to(tl.float32) + 1)), inside)


@triton.jit
def _norm(
    out, x, weight, bias, epsilon,
    SPAN: tl.constexpr, ROW_SPANS: tl.constexpr, WEIGHT_SPANS: tl.constexpr, SPANS: tl.constexpr, COLUMNS: tl.constexpr,
    CENTERED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    span, offset = tl.program_id(0) * SPANS + tl.arange(0, SPANS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, column = span // ROW_SPANS, span % ROW_SPANS * SPAN + offset
    inside = (row < tl.load(x.rows)) & (offset < SPAN)
    value = tl.load(x.data + row * x.stride + column, inside, 0.0).to(tl.float32)
    if CENTERED:
        value = tl.where(inside, value - tl.sum(value, 1, keep_dims=True) / SPAN, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / SPAN + epsilon)
    element = span % WEIGHT_SPANS * SPAN + offset
    if weight is not None:
        value *= tl.load(weight + element, inside, 0.0)
    if bias is not None:
        value += tl.load(bias + element, inside, 0.0)
    at = out.data + row * out.stride + column
    if ADD:
        value += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, value, inside)
