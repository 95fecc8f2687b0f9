"""Where each layer's history lies in the cache's memory: within a page, or within a slot of recurrent state."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.operations import KVPages
from greenroom.kernels.operations.kv_codes import BLOCK_DIMS, vector_bytes
from greenroom.kernels.operations.latent import LatentPages
from greenroom.messages.model import PAGE_TOKENS, AttentionKind, CacheGroup, CacheKind, KVCoding
from greenroom.models.errors import ModelError
from greenroom.models.grouping import form_groups
from greenroom.models.share import Cut, Share

_ALIGNMENT_BYTES = 64
STAMP_BYTES = _ALIGNMENT_BYTES


class _Place(NamedTuple):
    group: int
    offset_bytes: int


class Room:
    """What one layer has of every page, or of every slot, of its group. `elements` may be a `Cut`."""

    start = 0  # As a `CacheGroup`'s.

    def __init__(self, cache: "Cache", layer: int, kind: CacheKind, elements: int, window: int = 0) -> None:
        self._cache = cache
        self.layer = layer
        self.kind = kind
        self.window = window
        self.elements = Cut.of(elements).held if cache.share.holds else 0
        self.dtype = torch.float32 if kind == "recurrent" else cache.dtype
        self.size_bytes = _aligned(elements * self.dtype.itemsize)  # On one device. So all ranks form the same groups.
        self.held_bytes = _aligned(self.elements * self.dtype.itemsize)
        cache.rooms.append(self)

    @property
    def group(self) -> int:
        """Which of a chunk's tables leads to it."""
        return self._cache.places[self].group

    @property
    def data(self) -> Tensor:
        """[page or slot, elements]."""
        cache = self._cache
        pool = cache.slot_pool if self.kind == "recurrent" else cache.page_pool
        return pool[:, cache.places[self].offset_bytes :].view(self.dtype)[:, : self.elements]


class KeysAndValues(Room):
    def __init__(
        self, cache: "Cache", layer: int, kv_heads: int, head_dim: int, kind: AttentionKind, window: int
    ) -> None:
        self.kv_heads = Cut.of(kv_heads)
        elements = self.kv_heads.times(2 * cache.page_elements(layer, "heads", head_dim))
        super().__init__(cache, layer, kind, elements, window)
        self._reach = kind, window
        self.head_dim = head_dim

    @property
    def pages(self) -> KVPages:
        heads = torch.unflatten(self.data, 1, (self.kv_heads.held, -1))
        return KVPages(heads, self.group, self.head_dim, *self._reach, self._cache.coding)


class LaterKeysAndValues(KeysAndValues):
    """Full attention among the tokens from `start` on, of which there may be no more than come before."""

    def __init__(self, cache: "Cache", layer: int, kv_heads: int, head_dim: int, start: int) -> None:
        super().__init__(cache, layer, kv_heads, head_dim, "full", 0)
        self.start = start
        self._reach = "chunked", start  # To the kernels they are the second chunk.


class Latents(Room):
    def __init__(self, cache: "Cache", layer: int, rank: int, rotary_dim: int) -> None:
        elements = cache.page_elements(layer, "latents", rank) + cache.page_elements(layer, "rotary keys", rotary_dim)
        super().__init__(cache, layer, "latent", elements)
        self._widths = rank, rotary_dim

    @property
    def pages(self) -> LatentPages:
        return LatentPages(self.data, self.group, *self._widths, self._cache.coding)


class Cache:
    """Layers ask for room here as the model is built. They can use it once `memory` and `slots` are set.

    The memory is a pool of pages, which all the attention groups draw on, and then a pool of slots.

    A drafter's cache has no pages of its own. Each of its `target`'s is made longer by a stamp and a room for every
    layer of the drafter, so one table serves all its groups, and whatever keeps or moves a page takes both along.
    """

    memory: Tensor  # Bytes.
    slots = 0

    def __init__(
        self,
        dtype: torch.dtype,
        coding: KVCoding | None = None,
        target: "Cache | None" = None,
        share: Share | None = None,
    ) -> None:
        self.share = share or Share()
        self.dtype = torch.uint8 if coding else dtype
        self.coding = coding
        self.rooms: list[Room] = []
        self._target = target

    def keys_and_values(
        self, layer: int, kv_heads: int, head_dim: int, kind: AttentionKind = "full", window: int = 0
    ) -> KeysAndValues:
        if kind != "full" and window < 1:
            raise ModelError(f"layer {layer} has {kind} attention with a window of {window} tokens")
        return KeysAndValues(self, layer, kv_heads, head_dim, kind, 0 if kind == "full" else window)

    def latents(self, layer: int, rank: int, rotary_dim: int) -> Latents:
        return Latents(self, layer, rank, rotary_dim)

    def state(self, layer: int, elements: int) -> Room:
        return Room(self, layer, "recurrent", elements)

    def page_elements(self, layer: int, vectors: str, dims: int) -> int:
        """What one vector of each token takes of a page."""
        if self.coding and dims % BLOCK_DIMS:
            raise ModelError(
                f"--kv-cache-dtype {self.coding} needs {vectors} of a multiple of {BLOCK_DIMS} dimensions, "
                f"and layer {layer}'s have {dims}"
            )
        return PAGE_TOKENS * (vector_bytes(self.coding, dims) if self.coding else dims)

    def describe(self) -> tuple[CacheGroup, ...]:
        return tuple(
            CacheGroup(rooms[0].kind, tuple(sorted({room.layer for room in rooms})), rooms[0].window, rooms[0].start)
            for rooms in self._groups
        )

    @property
    def absent_groups(self) -> list[int]:
        """Those whose layers are all on other stages."""
        return [group for group, rooms in enumerate(self._groups) if not _held_bytes(rooms)]

    @cached_property
    def page_bytes(self) -> int:
        """Set it to a drafter's, if there is one."""
        needed = self._end_bytes
        # Were pages a large power of two apart, a head's part of each would fall on the same few sets of a CPU's cache.
        return needed + 4096 if needed >= 128 << 10 and needed % 8192 == 0 else needed

    @cached_property
    def slot_bytes(self) -> int:
        return sum(_held_bytes(rooms) for rooms in self._groups if rooms[0].kind == "recurrent")

    @property
    def page_pool(self) -> Tensor:
        return self.memory[: len(self.memory) - self.slots * self.slot_bytes].view(-1, self.page_bytes)

    @property
    def slot_pool(self) -> Tensor:
        return self.memory[len(self.memory) - self.slots * self.slot_bytes :].view(self.slots, self.slot_bytes)

    @property
    def stamps(self) -> Tensor:
        """[page, bytes], in which a drafter may note what its rooms hold."""
        assert self._target
        return self.page_pool[:, self._target._end_bytes :][:, :STAMP_BYTES]

    @cached_property
    def places(self) -> dict[Room, _Place]:
        places, offset_bytes = {}, self._target._end_bytes + STAMP_BYTES if self._target else 0
        for group, rooms in enumerate(self._groups):
            offset_bytes = offset_bytes if self._target else 0
            for room in rooms:
                places[room] = _Place(group, offset_bytes)
                offset_bytes += room.held_bytes
        return places

    @property
    def _end_bytes(self) -> int:
        """Where in a page the last room ends."""
        paged = (room for room in self.rooms if room.kind != "recurrent")
        return max((self.places[room].offset_bytes + room.held_bytes for room in paged), default=0)

    @cached_property
    def _groups(self) -> list[list[Room]]:
        alike: dict[tuple[CacheKind, int], list[Room]] = {}
        for room in sorted(self.rooms, key=lambda room: (room.window, room.kind)):
            alike.setdefault((room.kind, room.window), []).append(room)
        states = alike.pop(("recurrent", 0), None)
        paged = form_groups(list(alike.values()))
        return [*paged, states] if states else paged


def _held_bytes(rooms: list[Room]) -> int:
    return sum(room.held_bytes for room in rooms)


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
