"""Moving pages between the device and frames of host memory, which the KV manager and the executor share."""

import mmap
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Protocol

import structlog

from greenroom.messages.model import Pool
from greenroom.messages.plan import Plan
from greenroom.messages.tiers import Copied, Copy

log = structlog.get_logger()


class Frames:
    """Laid out as the arena is: the pages, then the slots. Memory is committed as frames are first written."""

    def __init__(self, fd: int, plan: Plan) -> None:
        self._fd = fd
        self._plan = plan

    def view(self, pool: Pool, frame: int) -> memoryview:
        return self._memory[self.extent(pool, frame)]

    def extent(self, pool: Pool, frame: int) -> slice:
        return _extent(self._plan, self._plan.tiering.frames[Pool.PAGES], pool, frame)

    @cached_property
    def _memory(self) -> memoryview:
        return memoryview(mmap.mmap(self._fd, self._plan.frame_bytes))


class Copier(Protocol):
    def copy(self, order: Copy) -> Copied: ...


class Mover(ABC):
    """It takes only as long as memory does, and knows neither what a page holds nor where a frame goes next."""

    def __init__(self, frames: Frames, plan: Plan) -> None:
        self._frames = frames
        self._plan = plan

    def copy(self, order: Copy) -> Copied:
        move = self._to_device if order.to_device else self._from_device
        try:
            for page, frame in zip(order.pages, order.frames, strict=True):
                extent = _extent(self._plan, self._plan.kv_pages + self._plan.scratch, order.pool, page)
                move(extent, self._frames.view(order.pool, frame))
        except OSError as error:
            log.warning("pages could not be copied", cause=error.strerror)
            return Copied(order.ticket, failed=True)
        return Copied(order.ticket)

    @abstractmethod
    def _to_device(self, extent: slice, frame: memoryview) -> None: ...

    @abstractmethod
    def _from_device(self, extent: slice, frame: memoryview) -> None: ...


def _extent(plan: Plan, pages: int, pool: Pool, index: int) -> slice:
    """The bytes of one page or slot, in a memory of so many pages."""
    start = plan.model.cache_bytes(pages, index) if pool is Pool.SLOTS else plan.model.cache_bytes(index, 0)
    return slice(start, start + plan.unit_bytes[pool])
