"""Latent attention. A program takes some heads of one token, so it loads only the slots that its token may see.

Keys are cut at absolute positions into spans, which are dealt in turn to a fixed number of strands. Each strand is an
online softmax, and strands are folded in order: by the program that walked them all, or, in a step with too few tokens
to fill the chip, by a second kernel. So the memory for a split step doesn't grow with the context.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations.latent import LatentOperations, LatentPages, rows_per_head
from greenroom.kernels.operations.tensors import PackedMatrix
from greenroom.kernels.triton.adapters import Adapters
from greenroom.kernels.triton.chips import INTERPRETER, Chip
from greenroom.kernels.triton.functions import LOG2_E
from greenroom.kernels.triton.kv_codes import load_levels, load_scales, store_coded
from greenroom.kernels.triton.pages import as_words, run_elements
from greenroom.kernels.triton.patching import Patcher
from greenroom.kernels.triton.product import product
from greenroom.kernels.triton.recorder import Recorder
from greenroom.kernels.triton.sizes import Rows
from greenroom.kernels.triton.softmax import EMPTY, SUM_COLUMNS, add_tile, fold
from greenroom.messages.model import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_SPAN = tl.constexpr(256)
_STRANDS = tl.constexpr(32)
_LAP = tl.constexpr(_STRANDS.value * _SPAN.value)  # From a span to the next of its strand.
_LEAST_DOT = 16  # The shortest side that `tl.dot` takes.


class _Pages(NamedTuple):
    data: Tensor
    stride: int
    tables: Tensor
    table_starts: Tensor
    row_chunks: Tensor
    positions: Tensor


class _Tile(NamedTuple):
    """It is part of the result, so it depends on the model and the chip, and never on the step."""

    heads: int
    keys: int
    stages: int


class Latent(LatentOperations):
    def __init__(self, recorder: Recorder, adapters: Adapters) -> None:
        self._recorder = recorder
        self._adapters = adapters

    def project_heads(self, x: Tensor, weight: PackedMatrix, outputs: int) -> Tensor:
        recorder, rows, heads = self._recorder, self._recorder.rows_of(x), x.shape[-1] // weight.inputs
        require(weight.outputs == heads * rows_per_head(outputs) > 0, "each head needs a matrix")
        out = recorder.new(rows, heads * outputs)
        matrix = recorder.matrix(weight)
        require(matrix.order is None, "the heads' matrices can't be reordered")
        operands = recorder.activations(x, rows, heads * weight.inputs), matrix.data, matrix.coded
        for size in recorder.sizes:
            tile_rows = 64 if size.of(rows) > 32 or recorder.chip == INTERPRETER else 16
            recorder.launch_in(
                size,
                _project_heads,
                (triton.cdiv(size.of(rows), tile_rows), triton.cdiv(outputs, 64), heads),
                *operands,
                recorder.activations(out, rows),
                INPUTS=weight.inputs,
                OUTPUTS=outputs,
                HEAD_ROWS=rows_per_head(outputs),
                ROWS=tile_rows,
                SIDE=64,
                STRIDE=matrix.coded.line_inputs.value if matrix.coded else 64,
                SWAPPED=matrix.coded is not None,
                num_stages=2,
            )
        Patcher(self._adapters, x, weight, heads).add(out)
        return out

    def store(self, latents: Tensor, keys: Tensor, cache: LatentPages) -> None:
        self._recorder.launch(
            _store,
            lambda size: (size.tokens,),
            self._recorder.activations(latents, Rows.TOKENS, cache.rank),
            self._recorder.activations(keys, Rows.TOKENS, cache.rotary_dim),
            self._pages(cache),
            **_widths(cache),
            **_held(cache),
        )

    def attend(self, queries: Tensor, rotary_queries: Tensor, cache: LatentPages, scale: float) -> Tensor:
        require(scale > 0, "attention's scale must be positive")
        recorder, pages, heads = self._recorder, self._pages(cache), queries.shape[-1] // cache.rank
        tile = _tile_for(heads, cache, queries.itemsize, recorder.chip)
        bands = triton.cdiv(heads, tile.heads)
        strands = min(_STRANDS.value, triton.cdiv(recorder.limits.positions, _SPAN.value))
        split_rows = min(recorder.chip.processors // (2 * bands), recorder.limits.tokens) if strands > 1 else 0
        out = recorder.new(Rows.TOKENS, queries.shape[-1])
        result = recorder.activations(out, Rows.TOKENS)
        sums = recorder.scratch((max(1, split_rows), heads, strands, cache.rank), torch.float32)
        softmaxes = recorder.scratch((max(1, split_rows), heads, strands, 2), torch.float32)
        for size in recorder.sizes:
            split = size.tokens <= split_rows
            recorder.launch_in(
                size,
                _attend,
                (size.tokens * bands, strands if split else 1),
                recorder.activations(queries, Rows.TOKENS, heads * cache.rank),
                recorder.activations(rotary_queries, Rows.TOKENS, heads * cache.rotary_dim),
                pages,
                scale * LOG2_E.value,
                *((sums, softmaxes) if split else (None, None)),
                result,
                **_widths(cache),
                **_held(cache),
                HEADS=heads,
                BAND=tile.heads,
                KEYS=tile.keys,
                num_warps=tile.heads // 4,
                num_stages=tile.stages,
            )
            if split:
                block = _widths(cache)["RANK_BLOCK"]
                arguments = sums, softmaxes, pages.positions, strands, result
                recorder.launch_in(size, _merge, (size.tokens, heads), *arguments, RANK=cache.rank, RANK_BLOCK=block)
        return out

    def _pages(self, cache: LatentPages) -> _Pages:
        data, group, rank, rotary_dim, coding = cache
        data, elements = as_words(data, coding), run_elements(rank, coding) + run_elements(rotary_dim, coding)
        require(bool(coding) or data.dtype == self._recorder.dtype, "a page holds codes, or has the model's precision")
        require(rank > 0 and rotary_dim >= 2, "a token needs a latent and a rotary key")
        require(data.shape[1:] == (elements,) and data[0].is_contiguous(), "a page must fit its latents and keys")
        self._recorder.limits.use_group(group, len(data), "latent")
        step = self._recorder.inputs
        return _Pages(data, data.stride(0), step.pages(group), step.table_starts, step.row_chunks, step.positions)


def _widths(cache: LatentPages) -> dict[str, int]:
    rank, rotary = (max(_LEAST_DOT, triton.next_power_of_2(width)) for width in (cache.rank, cache.rotary_dim))
    return {"RANK": cache.rank, "ROTARY": cache.rotary_dim, "RANK_BLOCK": rank, "ROTARY_BLOCK": rotary}


def _held(cache: LatentPages) -> dict[str, str | int | None]:
    return {"CODING": cache.coding, "RUN": run_elements(cache.rank, cache.coding)}


def _tile_for(heads: int, cache: LatentPages, element_bytes: int, chip: Chip) -> _Tile:
    """The largest whose queries and keys in flight fit in shared memory. The two accumulators limit the heads."""
    if chip == INTERPRETER:
        return _Tile(16, 128, 1)
    widths = _widths(cache)
    row_bytes = (widths["RANK_BLOCK"] + widths["ROTARY_BLOCK"]) * element_bytes
    band = 32 if heads > 16 and element_bytes == 2 else 16
    tiles = [_Tile(band, 32, 3), _Tile(band, 32, 2), _Tile(16, 16, 2)] if element_bytes == 2 else []
    fitting = (tile for tile in tiles if (tile.heads + tile.stages * tile.keys) * row_bytes < chip.shared_bytes)
    return next(fitting, _Tile(16, 16, 1))


@triton.jit
def _project_heads(
    x, weight, coded, out,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, HEAD_ROWS: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr,
    STRIDE: tl.constexpr, SWAPPED: tl.constexpr,
):  # fmt: skip
    rows, head = tl.load(out.rows), tl.program_id(2)
    if tl.program_id(0) * ROWS < rows:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        output = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
        x_rows, weight_row = x.data + row * x.stride + head * INPUTS, head * HEAD_ROWS + output
        total = product(x_rows, row < rows, weight, coded, weight_row, INPUTS, STRIDE, SWAPPED, INPUTS % STRIDE > 0)
        at = out.data + row * out.stride + head * OUTPUTS + output[None, :]
        tl.store(at, total.to(at.dtype.element_ty), (row < rows) & (output[None, :] < OUTPUTS))


@triton.jit
def _table_of(pages, row):
    return pages.tables + tl.load(pages.table_starts + tl.load(pages.row_chunks + row))


@triton.jit
def _store(
    latents, keys, pages,
    RANK: tl.constexpr, ROTARY: tl.constexpr, RANK_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    CODING: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(latents.rows):
        position = tl.load(pages.positions + row)
        page = pages.data + tl.load(_table_of(pages, row) + position // _PAGE).to(tl.int64) * pages.stride
        _store_vector(page, position % _PAGE, latents.data + row * latents.stride, RANK, RANK_BLOCK, CODING)
        _store_vector(page + RUN, position % _PAGE, keys.data + row * keys.stride, ROTARY, ROTARY_BLOCK, CODING)


@triton.jit
def _store_vector(run, slot, source, DIM: tl.constexpr, COLUMNS: tl.constexpr, CODING: tl.constexpr):
    column = tl.arange(0, COLUMNS)[None, :]
    x = tl.load(source + column, column < DIM, 0.0)
    if CODING is None:
        tl.store(run + slot * DIM + column, x, column < DIM)
    else:
        store_coded(run, tl.full((1, 1), slot, tl.int32), x.to(tl.float32), tl.full((1, 1), True, tl.int1), DIM, CODING)


@triton.jit
def _attend(
    queries, rotary_queries, pages, gain, split_sums, split_softmaxes, out,
    RANK: tl.constexpr, ROTARY: tl.constexpr, RANK_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    CODING: tl.constexpr, RUN: tl.constexpr, HEADS: tl.constexpr, BAND: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    bands = (HEADS + BAND - 1) // BAND
    row = tl.program_id(0) // bands
    if row < tl.load(out.rows):
        heads = tl.program_id(0) % bands * BAND + tl.arange(0, BAND)
        head, dim, turned = heads[:, None], tl.arange(0, RANK_BLOCK)[None, :], tl.arange(0, ROTARY_BLOCK)[None, :]
        real = (head < HEADS) & (dim < RANK)
        query = tl.load(queries.data + row * queries.stride + head * RANK + dim, real, 0.0)
        rotary_at = rotary_queries.data + row * rotary_queries.stride + head * ROTARY + turned
        rotary_query = tl.load(rotary_at, (head < HEADS) & (turned < ROTARY), 0.0)
        table, end = _table_of(pages, row), tl.load(pages.positions + row) + 1

        peak, total, sums = _empty(BAND, RANK_BLOCK)
        for strand in range(tl.program_id(1), _count_strands(end), tl.num_programs(1)):
            its_peak, its_total, its_sums = _walk(
                query, rotary_query, pages, table, strand, end, gain, RANK, ROTARY, CODING, RUN, KEYS
            )
            if split_sums is None:
                peak, total, sums = fold(peak, total, sums, its_peak, its_total, its_sums)
            else:
                share = (row * HEADS + heads) * tl.num_programs(1) + strand
                tl.store(split_softmaxes + 2 * share, its_peak, heads < HEADS)
                tl.store(split_softmaxes + 2 * share + 1, its_total, heads < HEADS)
                tl.store(split_sums + share[:, None] * RANK + dim, its_sums, real)
        if split_sums is None:
            tl.store(out.data + row * out.stride + head * RANK + dim, (sums / total[:, None]).to(query.dtype), real)


@triton.jit
def _merge(split_sums, split_softmaxes, positions, strands, out, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr):
    row, head = tl.program_id(0), tl.program_id(1)
    if row < tl.load(out.rows):
        dim = tl.arange(0, RANK_BLOCK)[None, :]
        peak, total, sums = _empty(1, RANK_BLOCK)
        for strand in range(_count_strands(tl.load(positions + row) + 1)):
            share = (row * tl.num_programs(1) + head) * strands + strand + tl.arange(0, 1)
            its_peak, its_total = tl.load(split_softmaxes + 2 * share), tl.load(split_softmaxes + 2 * share + 1)
            its_sums = tl.load(split_sums + share[:, None] * RANK + dim, dim < RANK, 0.0)
            peak, total, sums = fold(peak, total, sums, its_peak, its_total, its_sums)
        at = out.data + row * out.stride + head * RANK + dim
        tl.store(at, (sums / total[:, None]).to(at.dtype.element_ty), dim < RANK)


@triton.jit
def _count_strands(end):
    return tl.minimum((end + _SPAN - 1) // _SPAN, _STRANDS)


@triton.jit
def _empty(HEADS: tl.constexpr, DIMS: tl.constexpr):
    peak, total = tl.full((HEADS,), EMPTY, tl.float32), tl.full((HEADS,), 0.0, tl.float32)
    return peak, total, tl.full((HEADS, DIMS), 0.0, tl.float32)


@triton.jit
def _walk(
    query, rotary_query, pages, table, strand, end, gain,
    RANK: tl.constexpr, ROTARY: tl.constexpr, CODING: tl.constexpr, RUN: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One strand's softmax."""
    dim, turned = tl.arange(0, query.shape[1])[None, :], tl.arange(0, rotary_query.shape[1])[None, :]
    peak, _, sums = _empty(query.shape[0], query.shape[1])
    totals = tl.full((query.shape[0], SUM_COLUMNS), 0.0, tl.float32)
    first = strand * _SPAN
    for walked in range(0, (end - first) // _LAP * _SPAN + tl.minimum((end - first) % _LAP, _SPAN), KEYS):
        index = walked + tl.arange(0, KEYS)
        key = first + index // _SPAN * _LAP + index % _SPAN
        seen, slot = key < end, key % _PAGE
        page = pages.data + tl.load(table + key // _PAGE, seen, 0).to(tl.int64) * pages.stride
        if CODING is None:
            latents, scales = tl.load((page + slot * RANK)[:, None] + dim, seen[:, None] & (dim < RANK), 0.0), None
            keys = tl.load((page + RUN + slot * ROTARY)[:, None] + turned, seen[:, None] & (turned < ROTARY), 0.0)
            scores = tl.dot(query, latents.T, input_precision="ieee")
            scores = tl.dot(rotary_query, keys.T, scores, input_precision="ieee")
        else:
            latents = load_levels(page, slot, seen, RANK, query.shape[1], CODING, query.dtype)
            keys = load_levels(page + RUN, slot, seen, ROTARY, rotary_query.shape[1], CODING, query.dtype)
            scales = load_scales(page, slot, seen, RANK, CODING)
            scores = tl.dot(rotary_query, keys.T, input_precision="ieee")
            scores *= load_scales(page + RUN, slot, seen, ROTARY, CODING)[None, :]
            scores = tl.fma(tl.dot(query, latents.T, input_precision="ieee"), scales[None, :], scores)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        peak, totals, sums = add_tile(peak, totals, sums, scores, gain, latents, scales)
    return peak, tl.max(totals, 1), sums
