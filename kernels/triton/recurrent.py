"""The recurrent operations. Every size of step runs the same kernel with the same tile, so the bits can't differ.

A scan's program holds some columns of the state in registers, and takes them through one chunk's tokens in order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations.recurrent import Decay, HeadShape, RecurrentOperations, StateSlots, convolution_taps
from greenroom.kernels.triton.functions import activation, log1p
from greenroom.kernels.triton.recorder import Activations, Recorder
from greenroom.kernels.triton.sizes import Rows

_CONVOLVED_ROWS, _CONVOLVED_COLUMNS = 8, 128
_STATE_ELEMENTS = 2048  # What one warp holds. With no second warp, a token's sums need no barrier.


class Chunks(NamedTuple):
    """The step's chunks and their slots, as kernels see them."""

    total: Tensor
    first_rows: Tensor
    starts: Tensor
    lengths: Tensor
    table_starts: Tensor
    tables: Tensor
    slots: Tensor  # Offsets into it need 64 bits.
    slot_stride: int


class Recurrent(RecurrentOperations):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateSlots) -> Tensor:
        """All rows at once, and only then the windows, which the first rows of each chunk have read."""
        recorder, width, taps = self._recorder, x.shape[1], convolution_taps(x, weight)
        out, chunks = recorder.new(Rows.TOKENS, width), self._chunks(state, (taps - 1) * width)
        strips = triton.cdiv(width, _CONVOLVED_COLUMNS)
        sizes = {"WIDTH": width, "WINDOW": taps - 1, "COLUMNS": _CONVOLVED_COLUMNS}
        recorder.launch(
            _convolve,
            lambda size: (triton.cdiv(size.tokens, _CONVOLVED_ROWS), strips),
            recorder.tokens(x),
            recorder.vector(weight, taps * width),
            recorder.vector(bias, width),
            chunks,
            recorder.inputs.row_chunks,
            recorder.tokens(out),
            ROWS=_CONVOLVED_ROWS,
            **sizes,
        )
        rows = triton.next_power_of_2(taps - 1)
        recorder.launch(
            _move_window, lambda size: (size.chunks, strips), recorder.tokens(x), chunks, ROWS=rows, **sizes
        )
        return out

    def selective_scan(
        self,
        x: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        log_rates: Tensor,
        skip: Tensor,
        state: StateSlots,
    ) -> Tensor:
        recorder, width, key_dim = self._recorder, x.shape[1], keys.shape[1]
        out = recorder.new(Rows.TOKENS, width)
        dims, columns = _tile(key_dim, width)
        recorder.launch(
            _selective_scan,
            lambda size: (size.chunks, triton.cdiv(width, columns)),
            recorder.tokens(x),
            recorder.tokens(steps, width),
            recorder.tokens(keys),
            recorder.tokens(queries, key_dim),
            recorder.vector(log_rates, key_dim * width),
            recorder.vector(skip, width),
            self._chunks(state, key_dim * width),
            recorder.tokens(out),
            WIDTH=width,
            KEY_DIM=key_dim,
            DIMS=dims,
            COLUMNS=columns,
            num_warps=1,
        )
        return out

    def grouped_scan(
        self,
        x: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        decay: Decay,
        skip: Tensor,
        state: StateSlots,
        *,
        groups: int,
        step_range: tuple[float, float],
    ) -> Tensor:
        skips = self._recorder.vector(skip, steps.shape[1])
        return self._scan_heads(x, steps, keys, queries, decay, state, groups, skip=skips, step_range=step_range)

    def delta_rule(
        self,
        values: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        decay: Decay,
        strengths: Tensor,
        state: StateSlots,
        *,
        groups: int,
    ) -> Tensor:
        checked = self._recorder.tokens(strengths, steps.shape[1])
        return self._scan_heads(values, steps, keys, queries, decay, state, groups, strengths=checked)

    def _scan_heads(
        self,
        values: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        decay: Decay,
        state: StateSlots,
        groups: int,
        *,
        strengths: Activations | None = None,
        skip: Tensor | None = None,
        step_range: tuple[float, float] = (0.0, 0.0),
    ) -> Tensor:
        recorder, shape = self._recorder, HeadShape.of(values, steps, keys, groups)
        out = recorder.new(Rows.TOKENS, values.shape[1])
        dims, columns = _tile(shape.key_dim, shape.value_dim)
        recorder.launch(
            _scan_heads,
            lambda size: (size.chunks, shape.heads, triton.cdiv(shape.value_dim, columns)),
            recorder.tokens(values),
            recorder.tokens(steps),
            recorder.tokens(keys),
            recorder.tokens(queries, keys.shape[1]),
            recorder.vector(decay.log_rates, shape.heads),
            recorder.vector(decay.step_bias, shape.heads),
            strengths,
            skip,
            *map(float, step_range),
            self._chunks(state, shape.state_elements),
            recorder.tokens(out),
            GROUP_HEADS=shape.heads // groups,
            KEY_DIM=shape.key_dim,
            VALUE_DIM=shape.value_dim,
            DIMS=dims,
            COLUMNS=columns,
            num_warps=1,
        )
        return out

    def _chunks(self, state: StateSlots, elements: int) -> Chunks:
        state.check(elements)
        require(state.data.device.type == self._recorder.device.type, "slots must be on the device")
        self._recorder.limits.use_group(state.group, len(state.data), "recurrent")
        inputs = self._recorder.inputs
        return Chunks(
            inputs.chunk_count,
            inputs.chunk_rows,
            inputs.chunk_starts,
            inputs.chunk_lengths,
            inputs.table_starts,
            inputs.pages(state.group),
            state.data,
            state.data.stride(0),
        )


def _tile(key_dim: int, width: int) -> tuple[int, int]:
    """Narrow, since the columns are all that a long chunk has to spread over the chip."""
    dims = triton.next_power_of_2(key_dim)
    return dims, max(1, min(32, triton.next_power_of_2(width), _STATE_ELEMENTS // dims))


@triton.jit
def _slot(chunks, chunk, TARGET: tl.constexpr):
    slot = tl.load(chunks.tables + tl.load(chunks.table_starts + chunk) + TARGET)
    return chunks.slots + slot.to(tl.int64) * chunks.slot_stride


@triton.jit
def _first_state(chunks, chunk, elements, inside):
    tokens_before = tl.where(inside, tl.load(chunks.starts + chunk), 0)
    return tl.load(_slot(chunks, chunk, 0) + elements, tokens_before > 0, 0.0)


@triton.jit
def _read(x, row, columns, inside):
    return tl.load(x.data + row * x.stride + columns, inside, 0.0).to(tl.float32)


@triton.jit
def _softplus(x):
    return tl.maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def _history(x, chunks, chunk, rows, columns, inside, WIDTH: tl.constexpr, WINDOW: tl.constexpr):
    """Rows of `x`, where those before the chunk's first come from its window."""
    offsets = rows - tl.load(chunks.first_rows + chunk)
    remembered = inside & (offsets < 0) & (tl.load(chunks.starts + chunk) + offsets >= 0)
    earlier = tl.load(_slot(chunks, chunk, 0) + (WINDOW + offsets) * WIDTH + columns, remembered, 0.0)
    return tl.where(offsets < 0, earlier, _read(x, rows, columns, inside & (offsets >= 0)))


@triton.jit
def _convolve(
    x,
    weight,
    bias,
    chunks,
    row_chunks,
    out,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    count = tl.load(x.rows)
    if tl.program_id(0) * ROWS >= count:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    chunk = tl.load(row_chunks + rows, rows < count, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, columns < WIDTH, 0.0)
    for tap in tl.static_range(WINDOW + 1):
        inputs = _history(x, chunks, chunk, rows - WINDOW + tap, columns, inside, WIDTH, WINDOW)
        total += inputs * tl.load(weight + tap * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out.data + rows * out.stride + columns, activation(total, "silu"), inside)


@triton.jit
def _move_window(x, chunks, WIDTH: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    chunk = tl.program_id(0)
    if chunk >= tl.load(chunks.total):
        return
    places = tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (places < WINDOW) & (columns < WIDTH)
    rows = tl.load(chunks.first_rows + chunk) + tl.load(chunks.lengths + chunk) - WINDOW + places
    window = _history(x, chunks, chunk, rows, columns, inside, WIDTH, WINDOW)
    tl.debug_barrier()  # Within one slot, a thread writes where another reads.
    tl.store(_slot(chunks, chunk, 1) + places * WIDTH + columns, window, inside)


@triton.jit
def _selective_scan(
    x,
    steps,
    keys,
    queries,
    log_rates,
    skip,
    chunks,
    out,
    WIDTH: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    chunk = tl.program_id(0)
    if chunk >= tl.load(chunks.total):
        return
    dims, columns = tl.arange(0, DIMS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_key, in_row = dims < KEY_DIM, columns < WIDTH
    elements, inside = dims * WIDTH + columns, in_key & in_row
    state = _first_state(chunks, chunk, elements, inside)
    rates, skipped = -tl.exp(tl.load(log_rates + elements, inside, 0.0)), tl.load(skip + columns, in_row, 0.0)
    first_row = tl.load(chunks.first_rows + chunk)
    for row in range(first_row, first_row + tl.load(chunks.lengths + chunk)):
        value, step = _read(x, row, columns, in_row), _softplus(_read(steps, row, columns, in_row))
        state = state * tl.exp(step * rates) + _read(keys, row, dims, in_key) * (step * value)
        answer = tl.sum(state * _read(queries, row, dims, in_key), 0, keep_dims=True) + skipped * value
        tl.store(out.data + row * out.stride + columns, answer, in_row)
    tl.store(_slot(chunks, chunk, 1) + elements, state, inside)


@triton.jit
def _scan_heads(
    values,
    steps,
    keys,
    queries,
    log_rates,
    step_bias,
    strengths,
    skip,
    min_step,
    max_step,
    chunks,
    out,
    GROUP_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The delta rule if there are `strengths`, and otherwise Mamba-2's scan."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    if chunk >= tl.load(chunks.total):
        return
    dims, places = tl.arange(0, DIMS)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_key, in_head = dims < KEY_DIM, places < VALUE_DIM
    columns, key_columns = head * VALUE_DIM + places, head // GROUP_HEADS * KEY_DIM + dims
    elements, inside = (head * KEY_DIM + dims) * VALUE_DIM + places, in_key & in_head
    state = _first_state(chunks, chunk, elements, inside)
    rate, bias = -tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
    first_row = tl.load(chunks.first_rows + chunk)
    for row in range(first_row, first_row + tl.load(chunks.lengths + chunk)):
        key, query = _read(keys, row, key_columns, in_key), _read(queries, row, key_columns, in_key)
        value = _read(values, row, columns, in_head)
        step = _softplus(tl.load(steps.data + row * steps.stride + head).to(tl.float32) + bias)
        if strengths is None:
            step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
            state = state * tl.exp(step * rate) + key * (step * value)
            answer = tl.sum(state * query, 0, keep_dims=True) + tl.load(skip + head) * value
        else:
            strength = activation(tl.load(strengths.data + row * strengths.stride + head).to(tl.float32), "sigmoid")
            key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + 1e-6)
            query *= tl.rsqrt((tl.sum(query * query, 0, keep_dims=True) + 1e-6) * KEY_DIM)
            state *= tl.exp(step * rate)
            state += key * (strength * (value - tl.sum(state * key, 0, keep_dims=True)))
            answer = tl.sum(state * query, 0, keep_dims=True)
        tl.store(out.data + row * out.stride + columns, answer, in_head)
    tl.store(_slot(chunks, chunk, 1) + elements, state, inside)
