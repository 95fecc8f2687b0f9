"""Rotary positions, and the writing of keys and values to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import KVPages
from greenroom.kernels.triton.kv_codes import rotate_keys, store_coded
from greenroom.kernels.triton.pages import held_as, pages_of
from greenroom.kernels.triton.recorder import Activations, Recorder
from greenroom.kernels.triton.sizes import Rows
from greenroom.messages.model import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK_ELEMENTS = 1024


def rope_angles(recorder: Recorder, frequencies: Tensor, scale: float) -> Tensor:
    count, inputs = frequencies.shape[-1], recorder.inputs
    out = recorder.new(Rows.TOKENS, 2 * count, torch.float32)
    columns = triton.next_power_of_2(count)
    rows = max(1, 128 // columns)
    recorder.launch(
        _angles,
        lambda size: (triton.cdiv(size.tokens, rows),),
        recorder.tokens(out),
        recorder.vector(frequencies.flatten(), frequencies.numel()),
        inputs.positions,
        inputs.row_chunks,
        inputs.chunk_regimes,
        frequencies.numel() // count - 1,
        float(scale),
        COUNT=count,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


def rope(recorder: Recorder, x: Tensor, angles: Tensor, head_dim: int) -> None:
    require(x.shape[-1] % head_dim == 0, "a row must hold whole heads")
    heads, block = x.shape[-1] // head_dim, _heads_in_block(head_dim)
    recorder.launch(
        _rotate,
        lambda size: (triton.cdiv(size.tokens * heads, block),),
        recorder.tokens(x),
        _checked(recorder, angles, head_dim),
        HEADS=heads,
        DIM=head_dim,
        TURNS=angles.shape[1] // 2,
        BLOCK=block,
        COLUMNS=triton.next_power_of_2(head_dim),
    )


def rope_and_store(
    recorder: Recorder, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor | None, cache: KVPages
) -> None:
    pages, inputs, head_dim = pages_of(recorder, cache, queries, stores=True), recorder.inputs, cache.head_dim
    heads, kv_heads, block = queries.shape[-1] // head_dim, cache.data.shape[1], _heads_in_block(head_dim)
    recorder.launch(
        _rotate_and_store,
        lambda size: (triton.cdiv(size.tokens * (kv_heads if angles is None else heads), block),),
        recorder.tokens(queries),
        recorder.tokens(keys, kv_heads * head_dim),
        recorder.tokens(values, kv_heads * head_dim),
        None if angles is None else _checked(recorder, angles, head_dim),
        pages,
        inputs.positions,
        inputs.row_chunks,
        inputs.table_starts,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        TURNS=0 if angles is None else angles.shape[1] // 2,
        BLOCK=block,
        COLUMNS=triton.next_power_of_2(head_dim),
        **held_as(cache),
    )


def _heads_in_block(head_dim: int) -> int:
    return max(1, _BLOCK_ELEMENTS // int(triton.next_power_of_2(head_dim)))


def _checked(recorder: Recorder, angles: Tensor, head_dim: int) -> Activations:
    require(angles.shape[-1] <= head_dim, "there are more angles than a head can use")
    return recorder.tokens(angles)


@triton.jit
def _angles(
    out, frequencies, positions, row_chunks, regimes, last_regime, scale,
    COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    live = row < tl.load(out.rows)
    inside = live & (column < COUNT)
    regime = tl.minimum(tl.load(regimes + tl.load(row_chunks + row, live, 0)), last_regime)
    frequency = tl.load(frequencies + regime * COUNT + column, inside, 0.0)
    angle = (tl.load(positions + row, live, 0).to(tl.float32) * frequency).to(tl.float64)
    at = out.data + row * out.stride + column
    tl.store(at, tl.cos(angle).to(tl.float32) * scale, inside)
    tl.store(at + COUNT, tl.sin(angle).to(tl.float32) * scale, inside)


@triton.jit
def _rotate(
    x, angles, HEADS: tl.constexpr, DIM: tl.constexpr, TURNS: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    """A program takes a block of heads, counted through all the rows."""
    index, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, COLUMNS // 2)[None, :]
    row = index // HEADS
    inside = (row < tl.load(x.rows)) & (column < TURNS)
    at, angle = x.data + row * x.stride + index % HEADS * DIM + column, angles.data + row * angles.stride + column
    cos, sin = tl.load(angle, inside, 0.0), tl.load(angle + TURNS, inside, 0.0)
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + TURNS, inside, 0.0).to(tl.float32)
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + TURNS, second * cos + first * sin, inside)


@triton.jit
def _rotate_and_store(
    queries, keys, values, angles, pages, positions, row_chunks, table_starts,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TURNS: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, CODING: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    index, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, head = index // KV_HEADS, index % KV_HEADS
    live = row < tl.load(keys.rows)
    position = tl.load(positions + row, live, 0)
    table = pages.tables + tl.load(table_starts + tl.load(row_chunks + row, live, 0))
    page = tl.load(table + position // _PAGE, live, 0).to(tl.int64)
    if angles is not None:
        _rotate(queries, angles, HEADS, DIM, TURNS, BLOCK, COLUMNS)
        _rotate(keys, angles, KV_HEADS, DIM, TURNS, BLOCK, COLUMNS)
        tl.debug_barrier()
    inside = live & (column < DIM)
    key = tl.load(keys.data + row * keys.stride + head * DIM + column, inside, 0.0).to(tl.float32)
    value = tl.load(values.data + row * values.stride + head * DIM + column, inside, 0.0).to(tl.float32)
    # An earlier token of the chunk weighs this value by 0, and 0 times NaN is NaN. So the key carries the NaN instead,
    # and spoils only the tokens that attend to it.
    finite = tl.abs(value) < float("inf")
    key, value = tl.where(finite, key, float("nan")), tl.where(finite, value, 0.0)
    run, slot = pages.data + page * pages.stride + head * (2 * RUN), position % _PAGE
    if CODING is None:
        tl.store(run + slot * DIM + column, key, inside)
        tl.store(run + RUN + slot * DIM + column, value, inside)
    else:
        store_coded(run, slot, rotate_keys(key, SPAN), live, DIM, CODING)
        store_coded(run + RUN, slot, value, live, DIM, CODING)
