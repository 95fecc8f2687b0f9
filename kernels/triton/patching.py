"""Adds adapters' patches to a product: `(scale * x @ down.T) @ up.T`, a slice at a time and in order.

After a plain matmul, one kernel *shrinks* blocks of rows that share an adapter, and a second *expands* them into the
result. A decode has too few blocks to fill the chip, so the inputs are cut into strands, by their number alone, and
strands are added in order. A matrix's first slices go that way. Any more, and those of heads and experts, are shrunk by
the program that expands them, so no rank is too large for the scratch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.triton.adapters import ALIGNMENT_BYTES, SLICE_RANKS, Adapters, Entry
from greenroom.kernels.triton.functions import tanh
from greenroom.kernels.triton.recorder import Activations
from greenroom.kernels.triton.sizes import Size

_RANKS = tl.constexpr(SLICE_RANKS)
_ALIGNMENT = tl.constexpr(ALIGNMENT_BYTES)
_ENTRY_WORDS = tl.constexpr(len(Entry._fields))
_SHRUNK_SLICES = tl.constexpr(32)
_STRANDS = 8  # At most.
_STRAND_MULTIPLE = 1024
_CAP_BLOCK = 2048
_SHRINKERS = 4  # The programs that share a block's slices: as many as q, k and v have at rank 16, and one more.


class Patcher:
    """For one multiplication of `x`, which is not reordered. With no slots it records nothing."""

    def __init__(self, adapters: Adapters, x: Tensor, weight: PackedMatrix, heads: int | None = None) -> None:
        self._adapters, self._inputs, self._heads = adapters, weight.inputs, heads
        self._rows = adapters.recorder.rows_of(x)
        self._x = adapters.recorder.activations(x, self._rows)
        self._outputs, self._number = weight.outputs, adapters.number(weight, heads or 1)
        if adapters.slots:
            require(x.dtype == adapters.recorder.dtype, "adapters need inputs at the model's precision")
            shape = adapters.recorder.limits.tokens, _SHRUNK_SLICES.value, _STRANDS, SLICE_RANKS
            self._shrunk = None if heads else adapters.recorder.scratch(shape, torch.float32)

    def add(self, out: Tensor) -> None:
        recorder = self._adapters.recorder
        for size in recorder.sizes if self._adapters.slots else ():
            self.add_in(size, range(size.of(self._rows)), recorder.activations(out, self._rows))

    def add_in(self, size: Size, rows: range, out: Activations, softcap: float | None = None) -> None:
        """To those of x's `rows` that have an adapter. The first of them is the first row of `out`.

        A softcap is for every row, and gives the bits that the matmul's would have.
        """
        recorder, inputs, heads = self._adapters.recorder, self._inputs, self._heads or 1
        count, width = self._adapters.blocks_shape(size, self._rows)
        outputs = out.data.shape[-1] // heads if self._heads else self._outputs
        strand = triton.cdiv(inputs, _STRANDS * _STRAND_MULTIPLE) * _STRAND_MULTIPLE
        strands, height = triton.cdiv(inputs, strand), width - 1
        operands = self._x, self._adapters.blocks(self._rows), self._shrunk, self._number, rows.start, rows.stop, inputs
        if not self._heads:
            stride = min(triton.next_power_of_2(max(16, inputs)), 8192 // height // self._x.data.itemsize)
            options = {"ROWS": height, "INPUTS": stride, "num_stages": 2 if recorder.chip.is_amd else 4}
            recorder.launch_in(size, _shrink, (_SHRINKERS, strands, count), *operands, strand, **options)
        tile = 64 if height > 16 else 256 if outputs > 64 * recorder.chip.processors else 128
        across = min(triton.cdiv(outputs, tile), triton.cdiv(16 * recorder.chip.processors, count * heads))
        options = {"ROWS": height, "OUTPUTS": tile, "STRANDS": strands, "num_stages": 1}
        recorder.launch_in(size, _expand, (across, heads, count), *operands, out, outputs, **options)
        if softcap:
            grid = triton.cdiv(outputs, _CAP_BLOCK), len(rows)
            recorder.launch_in(size, _cap, grid, out, rows.start, outputs, softcap, BLOCK=_CAP_BLOCK)


class ExpertPatches(NamedTuple):
    """An expert's tile mixes adapters, and its patches come before its activation, so its own kernel adds them."""

    addresses: Tensor
    x: Tensor  # Not reordered.
    x_stride: int
    first_number: int
    row_choices: int  # How many choices share a row of x,
    top: int  # and how many an address.


@triton.jit
def add_expert_patches(total, patches, expert, choice, live, output, inputs, INPUTS: tl.constexpr):
    """Takes the rows' adapters in turn. The other rows gain zeros meanwhile, which changes no bit."""
    x_rows = patches.x + choice // patches.row_choices * patches.x_stride
    addresses = tl.load(patches.addresses + choice // patches.top, live, 0)
    address = tl.max(addresses)
    while address != 0:
        mine = addresses == address
        start, stop = _entries(address, patches.first_number + expert)
        for entry in range(start, stop, _ENTRY_WORDS):
            down, scale = _slice(address, entry, x_rows.dtype)
            inner = _shrunk(x_rows, mine, down, 0, inputs, inputs, INPUTS)
            total = _expanded(total, inner * scale, address, entry, down + _RANKS * inputs, output)
        addresses = tl.where(mine, 0, addresses)
        address = tl.max(addresses)
    return total


@triton.jit(do_not_specialize=["number", "first_row", "end_row"])
def _shrink(x, blocks, shrunk, number, first_row, end_row, inputs, strand, ROWS: tl.constexpr, INPUTS: tl.constexpr):
    address, row, live = _block(blocks, first_row, end_row, ROWS)
    if address != 0:
        start, stop = _entries(address, number)
        low, rank = tl.program_id(1) * strand, tl.arange(0, _RANKS)[None, :]
        slices = tl.minimum((stop - start) // _ENTRY_WORDS, _SHRUNK_SLICES)
        for index in range(tl.program_id(0), slices, tl.num_programs(0)):
            down, _ = _slice(address, start + index * _ENTRY_WORDS, x.data.dtype)
            inner = _shrunk(x.data + row * x.stride, live, down, low, tl.minimum(low + strand, inputs), inputs, INPUTS)
            part = (row * _SHRUNK_SLICES + index) * tl.num_programs(1) + tl.program_id(1)
            tl.store(shrunk + part * _RANKS + rank, inner, live)


@triton.jit(do_not_specialize=["number", "first_row", "end_row"])
def _expand(
    x, blocks, shrunk, number, first_row, end_row, inputs, out, outputs,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STRANDS: tl.constexpr,
):  # fmt: skip
    address, row, live = _block(blocks, first_row, end_row, ROWS)
    if address != 0:
        head = tl.program_id(1)
        start, stop = _entries(address, number + head)
        x_rows, out_rows = x.data + row * x.stride + head * inputs, out.data + (row - first_row) * out.stride
        for first in range(tl.program_id(0) * OUTPUTS, outputs * (stop > start), tl.num_programs(0) * OUTPUTS):
            output = first + tl.arange(0, OUTPUTS)
            at, inside = out_rows + head * outputs + output[None, :], live & (output[None, :] < outputs)
            total = tl.load(at, inside, 0.0).to(tl.float32)
            for entry in range(start, stop, _ENTRY_WORDS):
                first_output, end_output = _reach(address, entry)
                if first < end_output and first + OUTPUTS > first_output:
                    down, scale = _slice(address, entry, x.data.dtype)
                    index = (entry - start) // _ENTRY_WORDS
                    if shrunk is not None and index < _SHRUNK_SLICES:
                        inner = _strands_sum(shrunk, row * _SHRUNK_SLICES + index, live, STRANDS)
                    else:
                        inner = _shrunk(x_rows, live, down, 0, inputs, inputs, 64)
                    total = _expanded(total, inner * scale, address, entry, down + _RANKS * inputs, output)
            tl.store(at, total, inside)


@triton.jit(do_not_specialize=["first_row"])
def _cap(logits, first_row, vocab, softcap, BLOCK: tl.constexpr):
    row, token = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if first_row + row < tl.load(logits.rows):
        at = logits.data + row * logits.stride + token
        tl.store(at, softcap * tanh(tl.load(at, token < vocab, 0.0) / softcap), token < vocab)


@triton.jit
def _block(blocks, first_row, end_row, ROWS: tl.constexpr):
    """Its adapter's address, which is 0 if there is nothing to do, and its rows."""
    words = blocks + tl.program_id(2) * (1 + ROWS)
    row = tl.load(words + 1 + tl.arange(0, ROWS)[:, None]).to(tl.int32)
    live = (row >= first_row) & (row < end_row)
    return tl.load(words) * tl.max(live.to(tl.int32)), row, live


@triton.jit
def _entries(address, number):
    """The range of the directory's words that has a matrix's slices."""
    directory = address.to(tl.pointer_type(tl.int32))
    return tl.load(directory + number), tl.load(directory + number + 1)


@triton.jit
def _reach(address, entry):
    words = address.to(tl.pointer_type(tl.int32)) + entry
    return tl.load(words), tl.load(words + 1)


@triton.jit
def _slice(address, entry, POINTER: tl.constexpr):
    """Its `down`, and its scale."""
    words = address.to(tl.pointer_type(tl.int32)) + entry
    down = (address + tl.load(words + 3).to(tl.int64) * _ALIGNMENT).to(POINTER)
    return tl.multiple_of(down, 16), tl.load(words + 2).to(tl.float32, bitcast=True)


@triton.jit
def _shrunk(x_rows, live, down, low, high, inputs, INPUTS: tl.constexpr):
    inner, down_rows = tl.zeros((x_rows.shape[0], _RANKS), tl.float32), down + tl.arange(0, _RANKS)[:, None] * inputs
    for first in range(low, high, INPUTS):
        column = first + tl.arange(0, INPUTS)[None, :]
        left = tl.load(x_rows + column, live & (column < high), 0.0)
        inner = tl.dot(left, tl.load(down_rows + column, column < high, 0.0).T, inner, input_precision="ieee")
    return inner


@triton.jit
def _strands_sum(shrunk, part, live, STRANDS: tl.constexpr):
    at = shrunk + part * (STRANDS * _RANKS) + tl.arange(0, _RANKS)[None, :]
    inner = tl.load(at, live, 0.0)
    for strand in tl.static_range(1, STRANDS):
        inner += tl.load(at + strand * _RANKS, live, 0.0)
    return inner


@triton.jit
def _expanded(total, inner, address, entry, up, output):
    first_output, end_output = _reach(address, entry)
    output = output[:, None]
    at = up + (output - first_output) * _RANKS + tl.arange(0, _RANKS)[None, :]
    right = tl.load(at, (output >= first_output) & (output < end_output), 0.0)
    return tl.dot(inner.to(right.dtype), right.T, total, input_precision="ieee")
