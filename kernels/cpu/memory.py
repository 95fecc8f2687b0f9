"""Shared memory as tensors."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from greenroom.kernels.cpu import _native
from greenroom.kernels.device import Store
from greenroom.kernels.memfd import create_memfd, seal_memfd

HUGE_PAGE_BYTES = _native.HUGE_PAGE_BYTES


class SharedMemory:
    """The start of a memfd. It stays mapped while any view of `tensor` lives, unless it is closed."""

    def __init__(self, fd: int, size_bytes: int, *, writable: bool) -> None:
        self._mapping = _native.Mapping(fd, size_bytes, writable)
        self.tensor: Tensor = torch.from_numpy(self._mapping.array())
        self._huge_pages: set[int] = set()
        self._gets_huge_pages = True

    def commit(self, threads: int, on_progress: Callable[[float], None]) -> None:
        huge_pages = range(0, len(self.tensor), HUGE_PAGE_BYTES)
        with ThreadPoolExecutor(threads) as pool:
            for done, _ in enumerate(pool.map(self._mapping.collapse, huge_pages), 1):
                on_progress(done / len(huge_pages))

    def warm_up(self) -> None:
        self._mapping.populate()

    def will_write(self, offset_bytes: int, size_bytes: int) -> None:
        """Moves the range to huge pages, until one is refused: looking for them in fragmented memory can be slow."""
        first, end = max(offset_bytes, 0), min(offset_bytes + size_bytes, len(self.tensor))
        for huge_page in range(first - first % HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
            if self._gets_huge_pages and huge_page not in self._huge_pages:
                self._gets_huge_pages = self._mapping.collapse(huge_page)
                self._huge_pages.add(huge_page)

    def close(self) -> None:
        """Unmaps the memory at once. No view of it may be used afterwards."""
        self._mapping.close()


class HostStore(Store):
    lasting = True

    def gauge(self) -> None:
        return None

    def allocate(self, size_bytes: int) -> SharedMemory:
        size_bytes = max(1, size_bytes)  # A mapping can't be empty.
        fd = self.create("private", size_bytes)
        try:
            return self.map(fd, size_bytes, writable=True)
        finally:
            os.close(fd)

    def create(self, name: str, size_bytes: int) -> int:
        return create_memfd(name, whole_huge_pages(size_bytes))

    def map(self, fd: int, size_bytes: int, *, writable: bool) -> SharedMemory:
        return SharedMemory(fd, whole_huge_pages(size_bytes), writable=writable)

    def seal(self, fd: int) -> None:
        seal_memfd(fd)


def private_memory(size_bytes: int) -> mmap.mmap:
    """Zeros that are committed as they are touched, and that go back to the system and not to the heap."""
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


def whole_huge_pages(size_bytes: int) -> int:
    """Rounds a size up, since a mapping's last part is on a huge page only if it covers all of it."""
    return size_bytes + -size_bytes % HUGE_PAGE_BYTES
