"""Where adapters lie on a GPU, and how a step's rows find theirs.

A packed adapter is one run of bytes. Its patches are cut into *slices* of 16 ranks, each a `down` of [16, inputs] and
then an `up` of [outputs, 16]. Before them lies a directory of int32: for each matrix, by its number, the word at which
its slices' entries start, and then those entries.

Each step is told the addresses of its rows' adapters with its other inputs. So one graph serves any adapters, and a
step that is under way never hears of a later placing.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.operations.adapters import AdapterSlots, PackedAdapter, Patch, in_order
from greenroom.kernels.operations.experts import Projections
from greenroom.kernels.triton.inputs import Integers, Layout
from greenroom.kernels.triton.packing import dtype_of
from greenroom.kernels.triton.recorder import Recorder
from greenroom.kernels.triton.sizes import Rows, Size
from greenroom.messages.model import Precision

SLICE_RANKS = 16
ALIGNMENT_BYTES = 128
_USUAL_RANK = 32  # The pool has room for this on every matrix, in every slot.
_EXPERTS_SHARE = 1 / 32  # Of the GPU's memory, at most, for the experts' part of that. Few adapters change experts.


class Entry(NamedTuple):
    """A slice in the directory. Its outputs are counted within its head, if the matrix has heads."""

    first_output: int
    end_output: int
    scale_bits: int
    offset: int  # In units of ALIGNMENT_BYTES.


class Packed(NamedTuple):
    data: Tensor  # Bytes on the host, pinned.

    @property
    def size_bytes(self) -> int:
        return len(self.data)


class _Numbered(NamedTuple):
    first: int
    head_rows: int  # Each head counts as a matrix.


class Adapters(AdapterSlots):
    """They share one pool, whatever their ranks. One that finds no room there is read from the host's memory."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.slots = recorder.limits.adapters
        self._numbers: dict[int, _Numbered] = {}
        self._matrices = 0
        self._dense_widths = self._expert_widths = 0  # The sums of inputs and outputs.
        self._placed: dict[int, Packed] = {}
        self._pooled: dict[int, range] = {}
        self._addresses = np.zeros(self.slots + 1, np.int64)  # The last is NO_ADAPTER's, and stays 0.

    def number(self, matrix: PackedMatrix, heads: int = 1) -> int:
        """Notes a matrix that the program multiplies by. Its heads' numbers follow one another."""
        if (address := matrix.data.data_ptr()) not in self._numbers:
            self._numbers[address] = _Numbered(self._matrices, matrix.outputs // heads)
            self._matrices += heads
            self._dense_widths += heads * matrix.inputs + matrix.outputs
        return self._numbers[address].first

    def number_experts(self, projections: Projections) -> int:
        """The same, for the experts' matrices."""
        data, outputs, inputs, *_ = projections
        if data.data_ptr() not in self._numbers:
            for expert in range(len(data)):
                self._numbers[data.data_ptr() + expert * data.stride(0)] = _Numbered(self._matrices + expert, outputs)
            self._matrices += len(data)
            self._expert_widths += len(data) * (inputs + outputs)
        return self._numbers[data.data_ptr()].first

    def of_rows(self, rows: Rows) -> Tensor:
        """The address of each row's adapter, or 0."""
        words = self.recorder.inputs.feed(
            ("adapters", rows),
            2 * self.recorder.limits.tokens,
            lambda layout, _: self._addresses_in(layout, rows).view(np.int32),
        )
        return words.view(torch.int64)

    def blocks(self, rows: Rows) -> Tensor:
        """Rows that share an adapter. A block is its address, or 0 if it is spare, and then rows, padded with -1."""
        words = 2 * max(math.prod(self.blocks_shape(size, rows)) for size in self.recorder.sizes)
        return self.recorder.inputs.feed(("adapter blocks", rows), words, partial(self._cut, rows)).view(torch.int64)

    def blocks_shape(self, size: Size, rows: Rows) -> tuple[int, int]:
        count = size.of(rows)
        height = 16 if count <= 256 else 64
        return min(count, count // height + min(self.slots, size.chunks)), 1 + height

    def pack(self, patches: Sequence[Patch], precision: Precision) -> Packed:
        require(dtype_of(precision) == self.recorder.dtype, "an adapter is held at its program's precision")
        slices = sorted(self._slices(patches), key=lambda numbered: numbered[0])
        counts = np.bincount([number + 1 for number, _ in slices], minlength=self._matrices + 1)
        starts = len(counts) + len(Entry._fields) * counts.cumsum()
        itemsize = self.recorder.dtype.itemsize
        sizes = [4 * int(starts[-1]), *(SLICE_RANKS * (x.matrix.inputs + len(x.up)) * itemsize for _, x in slices)]
        *offsets, end = accumulate(size + -size % ALIGNMENT_BYTES for size in sizes)
        data = torch.zeros(end, dtype=torch.uint8, pin_memory=self.recorder.device.type == "cuda")
        directory = starts.tolist()
        for (_, patch), offset in zip(slices, offsets, strict=True):
            scale_bits = int(np.float32(patch.scale).view(np.int32))
            directory += Entry(patch.first_output, patch.end_output, scale_bits, offset // ALIGNMENT_BYTES)
            _write_slice(patch, data[offset:].view(self.recorder.dtype))
        data.view(torch.int32)[: len(directory)] = torch.tensor(directory)
        return Packed(data)

    def place(self, slot: int, adapter: PackedAdapter | None) -> None:
        """Its copies are queued behind the steps under way, so they may overwrite what those read."""
        require(0 <= slot < self.slots, f"adapter slot {slot} is outside 0 to {self.slots - 1}")
        assert adapter is None or isinstance(adapter, Packed)
        if slot in self._placed and slot not in self._pooled and self.pool.is_cuda:
            torch.cuda.synchronize()  # The host's memory would be freed at once, and steps may be reading it.
        self._placed.pop(slot, None)
        self._pooled.pop(slot, None)
        self._addresses[slot] = 0
        if adapter is not None:
            self._placed[slot], self._addresses[slot] = adapter, adapter.data.data_ptr()
        for waiting in [slot for slot in self._placed if slot not in self._pooled]:
            if self._placed[waiting].size_bytes <= len(self.pool) - sum(map(len, self._pooled.values())):
                self._copy_in(waiting)

    def reserve(self) -> None:
        """Takes the pool's memory, once the model is recorded, so that start-up measures it."""
        self.pool.zero_()

    @cached_property
    def pool(self) -> Tensor:
        device, width_bytes = self.recorder.device, self.slots * _USUAL_RANK * self.recorder.dtype.itemsize
        experts_bytes = self._expert_widths * width_bytes
        if device.type == "cuda":
            experts_bytes = min(experts_bytes, int(torch.cuda.mem_get_info(device)[1] * _EXPERTS_SHARE))
        return torch.empty(self._dense_widths * width_bytes + experts_bytes, dtype=torch.uint8, device=device)

    def _copy_in(self, slot: int) -> None:
        """To the first gap that holds it. If none does, all are copied in again with no gaps."""
        data, taken = self._placed[slot].data, sorted(self._pooled.values(), key=lambda span: span.start)
        gaps = zip([0, *(span.stop for span in taken)], [*(span.start for span in taken), len(self.pool)], strict=True)
        start = next((start for start, stop in gaps if stop - start >= len(data)), None)
        if start is None:
            others, self._pooled = self._pooled, {}
            for each in (*others, slot):
                self._copy_in(each)
        else:
            self._pooled[slot] = range(start, start + len(data))
            self._addresses[slot] = self.pool[start : start + len(data)].copy_(data, non_blocking=True).data_ptr()

    def _slices(self, patches: Sequence[Patch]) -> Iterator[tuple[int, Patch]]:
        """Each with its matrix's number. An embedding has none, unless it is the head too."""
        for matrix, down, up, scale, first_output in in_order(patches):
            if numbered := self._numbers.get(matrix.data.data_ptr()):
                head, first = divmod(first_output, numbered.head_rows)
                require(first + len(up) <= numbered.head_rows, "a patch must lie within one head's rows")
                for ranks in (slice(low, low + SLICE_RANKS) for low in range(0, len(down), SLICE_RANKS)):
                    yield numbered.first + head, Patch(matrix, down[ranks], up[:, ranks], scale, first)

    def _addresses_in(self, layout: Layout, rows: Rows) -> NDArray[np.int64]:
        addresses = self._addresses[[chunk.adapter for chunk in layout.chunks]][layout.row_chunks]
        return addresses if rows is Rows.TOKENS else addresses[layout.sampled_rows]

    def _cut(self, rows: Rows, layout: Layout, size: Size) -> Integers:
        addresses, blocks = self._addresses_in(layout, rows), np.full(self.blocks_shape(size, rows), -1, np.int64)
        blocks[:, 0], used, height = 0, 0, blocks.shape[1] - 1
        for address in np.unique(addresses[addresses != 0]):
            members = np.flatnonzero(addresses == address)
            own = blocks[used : used - (-len(members) // height)]
            own[:, 0], own[:, 1:].flat[: len(members)] = address, members
            used += len(own)
        return blocks.view(np.int32)


def _write_slice(patch: Patch, zeros: Tensor) -> None:
    (ranks, inputs), outputs = patch.down.shape, len(patch.up)
    down, up = zeros[: SLICE_RANKS * (inputs + outputs)].tensor_split([SLICE_RANKS * inputs])
    down.view(-1, inputs)[:ranks] = patch.down
    up.view(outputs, -1)[:, :ranks] = patch.up
