"""Paged attention. One kernel serves prefill, decode, and decode that is split over programs, with the same bits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import KVPages
from greenroom.kernels.triton.chips import Chip
from greenroom.kernels.triton.functions import LOG2_E, tanh
from greenroom.kernels.triton.kv_codes import load_levels, load_scales, rotate_queries
from greenroom.kernels.triton.pages import held_as, pages_of
from greenroom.kernels.triton.recorder import Recorder
from greenroom.kernels.triton.sizes import Rows
from greenroom.kernels.triton.softmax import EMPTY, SEGMENT_TOKENS, SUM_COLUMNS, add_tile, fold
from greenroom.messages.model import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_SEGMENT = tl.constexpr(SEGMENT_TOKENS)
_TILE_BYTES = 16384  # Of keys, and as many of values.
_UNEVEN_SHARERS = 16  # The programs that may share one context, however many the sequences.


class Scoring(NamedTuple):
    """A product of query and key becomes `gain * product`, or `gain * tanh(squash * product)`, in powers of two."""

    gain: float
    squash: float | None
    window: int


class Parts(NamedTuple):
    """The state of each segment, by block, query head and segment, when programs share a sequence."""

    statistics: Tensor  # Peak and total.
    mixed: Tensor
    segments: int


def attend(
    recorder: Recorder, queries: Tensor, cache: KVPages, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    require(scale > 0 and (softcap is None or softcap > 0), "attention's scale and softcap must be positive")
    pages = pages_of(recorder, cache, queries, stores=False)
    chip, dim, kv_heads = recorder.chip, cache.head_dim, cache.data.shape[1]
    heads, columns = queries.shape[-1] // dim, max(16, triton.next_power_of_2(dim))
    group, head_bytes = heads // kv_heads, columns * (queries if cache.coding else cache.data).itemsize
    result = recorder.new(Rows.TOKENS, heads * dim)
    out, sinks = recorder.tokens(result), recorder.vector(sinks, heads)
    scoring = Scoring((softcap or scale) * LOG2_E.value, softcap and scale / softcap, cache.window)
    operands = out, recorder.tokens(queries), pages, scoring, sinks, recorder.inputs.horizons
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "COLUMNS": columns, "KIND": cache.kind}
    held = held_as(cache)
    tile = min(64, max(16, _TILE_BYTES // head_bytes))  # It is part of the result.
    group_rows = triton.next_power_of_2(group)
    few_rows, many_rows = max(16, group_rows), max(16, group_rows, min(128, 2 * _TILE_BYTES // head_bytes))
    singles, blocks = recorder.inputs.singles(), recorder.inputs.blocks(many_rows // group)
    splitting = [size for size in recorder.sizes if size.uneven or size.chunks * kv_heads < 0.95 * chip.processors]
    parts = _parts(recorder, max((size.chunks for size in splitting), default=1) * heads, dim)

    for size in recorder.sizes:
        warps = 8 if many_rows * columns >= 128 * 128 and not chip.is_amd else 4
        launch = _launch_options(chip, many_rows, tile, head_bytes, warps, stages=5)
        grid = blocks.most(size) * kv_heads, 1
        recorder.launch_in(size, _attend, grid, *operands, blocks.words, None, BULK=True, **shape, **held, **launch)

        # The fewer the programs, the more loads each must keep in flight.
        programs, split = singles.most(size) * kv_heads, parts if size in splitting else None
        crowded = not split and programs >= 3 * chip.processors and few_rows * columns <= 16 * 128
        launch = _launch_options(chip, few_rows, tile, head_bytes, *((2, 2) if crowded else (4, 5)))
        sharers = max(triton.cdiv(4 * chip.processors, programs), _UNEVEN_SHARERS * size.uneven)
        grid = programs, min(parts.segments, sharers) if split else 1
        recorder.launch_in(size, _attend, grid, *operands, singles.words, split, BULK=False, **shape, **held, **launch)
        if split:
            arguments = out, cache.window, sinks, singles.words, parts
            recorder.launch_in(size, _merge, (programs,), *arguments, ROWS=group_rows, **shape)
    return result


def _parts(recorder: Recorder, heads: int, dim: int) -> Parts:
    segments = triton.cdiv(recorder.limits.positions, SEGMENT_TOKENS)
    statistics, mixed = (recorder.scratch((heads, segments, width), torch.float32) for width in (2, dim))
    return Parts(statistics, mixed, segments)


def _launch_options(chip: Chip, rows: int, tile: int, head_bytes: int, warps: int, stages: int) -> dict[str, int]:
    """As many of the stages as fit in shared memory beside the queries and their weights."""
    spare_bytes = chip.shared_bytes - rows * (head_bytes + 4 * tile)
    room = spare_bytes // (2 * tile * head_bytes)
    stages = max(1, min(2, room + 1) if chip.is_amd else min(stages, room))  # AMD's last stage is in registers.
    return {"ROWS": rows, "TILE": tile, "num_warps": warps, "num_stages": stages}


@triton.jit
def _attend(
    out, queries, pages, scoring, sinks, horizons, blocks, parts,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr,
    CODING: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    BULK: tl.constexpr,
):  # fmt: skip
    """A program takes one KV head for a block of tokens. Its rows are their query heads."""
    block, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    words = blocks + 4 * block
    tokens, first_row, start, table = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    if tokens > 0:
        token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
        column, live = tl.arange(0, COLUMNS)[None, :], token < tokens
        end = _last_visible(horizons + first_row, start, tokens - 1, scoring.window, KIND, BULK) + 1
        shared_end = _last_visible(horizons + first_row, start, 0, scoring.window, KIND, BULK) + 1
        last = _last_visible(horizons + first_row, start, tl.minimum(token, tokens - 1), scoring.window, KIND, BULK)
        inside = live[:, None] & (column < DIM)
        row, within = (first_row + token)[:, None], head[:, None] * DIM + column
        query = tl.load(queries.data + row * queries.stride + within, inside, 0.0)
        query = query.to(pages.data.dtype.element_ty) if CODING is None else rotate_queries(query, SPAN)
        earliest = _first_visible(start, scoring.window, KIND)
        reach = last, _first_visible(start + token, scoring.window, KIND), earliest
        cache = pages.data + kv_head * (2 * RUN), pages.stride, pages.tables + table
        step = query, cache, reach

        peak, total, mixed = _initial(sinks, head, ROWS, COLUMNS)
        for segment in range(earliest // _SEGMENT + tl.program_id(1), (end - 1) // _SEGMENT + 1, tl.num_programs(1)):
            low = tl.maximum(segment * _SEGMENT, earliest // TILE * TILE)
            high = tl.minimum((segment + 1) * _SEGMENT, end)
            state = (
                tl.full((ROWS,), EMPTY, tl.float32),
                tl.full((ROWS, SUM_COLUMNS), 0, tl.float32),
                tl.full((ROWS, COLUMNS), 0, tl.float32),
            )
            if BULK:  # Tiles that every row sees whole need no masks.
                if KIND == "sliding" or KIND == "chunked":
                    edge = (_first_visible(start + tokens - 1, scoring.window, KIND) + TILE - 1) // TILE * TILE
                    edge = tl.minimum(tl.maximum(edge, low), high)
                    state = _walk(state, step, scoring, low, edge, DIM, KIND, CODING, RUN, TILE, True)
                    low = edge
                edge = tl.minimum(tl.maximum(shared_end // TILE * TILE, low), high)
                state = _walk(state, step, scoring, low, edge, DIM, KIND, CODING, RUN, TILE, False)
                low = edge
            next_peak, totals, next_mixed = _walk(state, step, scoring, low, high, DIM, KIND, CODING, RUN, TILE, True)
            if parts is None:
                peak, total, mixed = fold(peak, total, mixed, next_peak, tl.max(totals, 1), next_mixed)
            else:
                part = (block * KV_HEADS * GROUP + head).to(tl.int64) * parts.segments + segment
                tl.store(parts.statistics + 2 * part, next_peak, live)
                tl.store(parts.statistics + 2 * part + 1, tl.max(totals, 1), live)
                tl.store(parts.mixed + part[:, None] * DIM + column, next_mixed, inside)
        if parts is None:
            tl.store(out.data + row * out.stride + within, mixed / total[:, None], inside)


@triton.jit
def _walk(
    state, step, scoring, low, high,
    DIM: tl.constexpr, KIND: tl.constexpr, CODING: tl.constexpr, RUN: tl.constexpr, TILE: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """Adds the keys from `low` to `high` to a segment's state."""
    peak, totals, mixed = state
    query, cache, reach = step
    data, page_stride, table = cache
    last_visible, first_visible, earliest = reach
    column = tl.arange(0, query.shape[1])[None, :]
    for first in range(low, high, TILE):
        key = first + tl.arange(0, TILE)
        # Other slots may hold anything, and earlier pages may have been freed.
        written = (key >= earliest) & (key < high) if MASKED else tl.full((TILE,), True, tl.int1)
        run, slot = data + tl.load(table + key // _PAGE, written, 0).to(tl.int64) * page_stride, key % _PAGE
        if CODING is None:
            at, inside = (run + slot * DIM)[:, None] + column, written[:, None] & (column < DIM)
            keys, values, value_scales = tl.load(at, inside, 0.0), tl.load(at + RUN, inside, 0.0), None
            scores = tl.dot(query, keys.T, input_precision="ieee")
        else:
            keys = load_levels(run, slot, written, DIM, query.shape[1], CODING, query.dtype)
            scores = tl.dot(query, keys.T, input_precision="ieee")
            scores *= load_scales(run, slot, written, DIM, CODING)[None, :]
            values = load_levels(run + RUN, slot, written, DIM, query.shape[1], CODING, query.dtype)
            value_scales = load_scales(run + RUN, slot, written, DIM, CODING)
        if scoring.squash is not None:
            scores = tanh(scores * scoring.squash)
        if MASKED:
            visible = key[None, :] <= last_visible[:, None]
            if KIND == "sliding" or KIND == "chunked":
                visible &= key[None, :] >= first_visible[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        peak, totals, mixed = add_tile(peak, totals, mixed, scores, scoring.gain, values, value_scales)
    return peak, totals, mixed


@triton.jit
def _merge(
    out, window, sinks, blocks, parts,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Folds one token's segments, as `_attend` would have."""
    block, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    words = blocks + 4 * block
    tokens, row, position = tl.load(words), tl.load(words + 1), tl.load(words + 2)
    if tokens > 0:
        head, column = kv_head * GROUP + tl.arange(0, ROWS) % GROUP, tl.arange(0, COLUMNS)[None, :]
        first_part = (block * KV_HEADS * GROUP + head).to(tl.int64) * parts.segments
        peak, total, mixed = _initial(sinks, head, ROWS, COLUMNS)
        first = _first_visible(position, window, KIND) // _SEGMENT
        last = _last_visible(None, position, 0, window, KIND, False) // _SEGMENT
        for segment in tl.range(first, last + 1, loop_unroll_factor=8):  # Unrolled, the loads overlap.
            part = first_part + segment
            next_peak, next_total = tl.load(parts.statistics + 2 * part), tl.load(parts.statistics + 2 * part + 1)
            next_mixed = tl.load(parts.mixed + part[:, None] * DIM + column, column < DIM, 0.0)
            peak, total, mixed = fold(peak, total, mixed, next_peak, next_total, next_mixed)
        inside = (tl.arange(0, ROWS) < GROUP)[:, None] & (column < DIM)
        tl.store(out.data + row * out.stride + head[:, None] * DIM + column, mixed / total[:, None], inside)


@triton.jit
def _initial(sinks, head, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A sink is a first segment, of one score and no value."""
    peak = tl.full((ROWS,), EMPTY, tl.float32) if sinks is None else tl.load(sinks + head) * LOG2_E
    return peak, tl.full((ROWS,), sinks is not None, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)


@triton.jit
def _first_visible(position, window, KIND: tl.constexpr):
    if KIND == "sliding":
        first = tl.maximum(position + 1 - window, 0)
    elif KIND == "chunked":
        first = position - position % window
    else:
        first = position * 0
    return first


@triton.jit
def _last_visible(horizons, start, token, window, KIND: tl.constexpr, BULK: tl.constexpr):
    """Of a block's token. One that attends alone ends its chunk or is a draft, so it sees no later one."""
    if KIND == "cross":
        last = (start + token) * 0 + window - 1
    elif BULK:
        last = tl.load(horizons + token)
    else:
        last = start + token
    return last
