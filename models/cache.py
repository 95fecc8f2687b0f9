"""Where each layer's keys and values lie within a KV page."""

import torch
from torch import Tensor

from greenroom.kernels.operations import KVPages
from greenroom.messages.model import PAGE_TOKENS, CacheGroup


class Cache:
    """A model's layers join cache groups here as it is built. They can be used once `memory` is set.

    All groups draw on one pool of pages, so a page is as large as the largest group needs.
    """

    memory: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.groups: list[FullGroup] = []

    @property
    def page_bytes(self) -> int:
        return max(group.page_elements for group in self.groups) * self.dtype.itemsize

    def describe(self) -> tuple[CacheGroup, ...]:
        return tuple(CacheGroup(kind="full", layers=tuple(group.layers)) for group in self.groups)


class FullGroup:
    """Layers that keep the keys and values of every token."""

    def __init__(self, cache: Cache, kv_heads: int, head_dim: int) -> None:
        self._cache = cache
        self._index = len(cache.groups)
        self._head_elements = 2 * PAGE_TOKENS * head_dim
        self.kv_heads = kv_heads
        self.head_dim = head_dim
        self.layers: list[int] = []
        cache.groups.append(self)

    @property
    def page_elements(self) -> int:
        return len(self.layers) * self.kv_heads * self._head_elements

    def pages_of(self, layer: int) -> KVPages:
        pages = self._cache.memory.view(-1, self._cache.page_bytes).view(self._cache.dtype)
        layers = pages[:, : self.page_elements].view(len(pages), -1, self.kv_heads, self._head_elements)
        return KVPages(layers[:, self.layers.index(layer)], self._index, self.head_dim)
