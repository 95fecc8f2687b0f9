"""The threads that carry out the KV manager's orders. Their answers are messages, so a replay needs no disk."""

import asyncio
import errno
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Self

import structlog

from greenroom.actors.kv_manager.disk import DiskStore, Entry
from greenroom.actors.runtime.arena import Arena
from greenroom.actors.runtime.core import Submit
from greenroom.actors.runtime.mover import Frames, Mover
from greenroom.messages.control import Setup
from greenroom.messages.plan import Plan
from greenroom.messages.tiers import Copied, Copy, Filed, Label, Overdue, Read, Seek, Write
from greenroom.messages.wire import CoreMessage

log = structlog.get_logger()

PATIENCE_S = 2.0  # For one batch. A disk as slow as that is no faster than computing its pages again.

Answer = Copied | Filed


class ArenaMover(Mover):
    """For a cache in a memfd. The kernel does the copying, with no page faults and without Python's lock."""

    def __init__(self, kv_fd: int, frames: Frames, plan: Plan) -> None:
        super().__init__(frames, plan)
        self._fd = kv_fd

    def _to_device(self, extent: slice, frame: memoryview) -> None:
        _require_whole(frame, os.pwrite(self._fd, frame, extent.start))

    def _from_device(self, extent: slice, frame: memoryview) -> None:
        _require_whole(frame, os.preadv(self._fd, [frame], extent.start))


class Porter:
    """Copying, reading and writing have a thread each. So none waits for another, and the core waits for none."""

    def __init__(self, submit: Submit, frames: Frames, mover: Mover | None, disk: DiskStore | None) -> None:
        self._submit = submit
        self._frames = frames
        self._mover = mover
        self._disk = disk
        self._copier, self._reader, self._writer = (ThreadPoolExecutor(1, name) for name in ("copy", "read", "write"))
        self._news: asyncio.Queue[asyncio.Future[Answer] | Overdue] = asyncio.Queue()

    @classmethod
    def open(cls, setup: Setup, plan: Plan, submit: Submit) -> Self:
        frames, folder = Frames(setup.frames_fd, plan), setup.options.kv_disk_folder
        mover = ArenaMover(Arena(*setup.arena_fds).kv_fd, frames, plan) if plan.shares_cache else None
        return cls(submit, frames, mover, DiskStore(Path(folder), plan.tiering.disk_bytes, plan) if folder else None)

    async def run(self) -> None:
        while True:
            news = await self._news.get()
            self._submit(news if isinstance(news, Overdue) else news.result())

    def deliver(self, message: CoreMessage) -> None:
        match message:
            case Copy() if self._mover:
                self._start(self._copier, partial(self._mover.copy, message))
            case Write() if self._disk:
                self._start(self._writer, partial(self._write, self._disk, message))
            case Seek() | Read() if self._disk:
                answer = self._start(self._reader, partial(self._find, self._disk, message))
                timer = asyncio.get_running_loop().call_later(PATIENCE_S, self._give_up, message.ticket, answer)
                answer.add_done_callback(lambda _: timer.cancel())

    def _start(self, thread: ThreadPoolExecutor, work: Callable[[], Answer]) -> asyncio.Future[Answer]:
        answer = asyncio.get_running_loop().run_in_executor(thread, work)
        answer.add_done_callback(self._news.put_nowait)
        return answer

    def _give_up(self, ticket: int, answer: asyncio.Future[Answer]) -> None:
        if not answer.done():
            log.warning("the disk tier is slow, so it is passed over until it answers", waited_s=PATIENCE_S)
            self._news.put_nowait(Overdue(ticket))

    def _find(self, disk: DiskStore, order: Seek | Read) -> Filed:
        if isinstance(order, Seek):
            return _filed(disk, order.ticket, filter(disk.has, order.keys))
        views = {key: self._frames.view(order.pool, frame) for key, frame in zip(order.keys, order.frames, strict=True)}
        return _filed(disk, order.ticket, takewhile(lambda key: disk.read(key, views[key]), order.keys))

    def _write(self, disk: DiskStore, order: Write) -> Filed:
        written = 0
        if order.spoiled:
            disk.discard(order.spoiled)
        if order.labels:
            views = (self._frames.view(order.pool, frame) for frame in order.frames)
            written = disk.write(list(zip(map(_entry, order.labels), views, strict=True)))
        if found := [label for label in order.used if disk.has(label.key)]:
            disk.touch(map(_entry, found))
        return _filed(disk, order.ticket, (label.key for label in found), written)


def _entry(label: Label) -> Entry:
    return Entry(label.key, label.parent, label.keep_s)


def _filed(disk: DiskStore, ticket: int, found: Iterable[bytes], written: int = 0) -> Filed:
    return Filed(ticket, tuple(found), written, disk.size_bytes, disk.faults)


def _require_whole(frame: memoryview, moved_bytes: int) -> None:
    if moved_bytes != frame.nbytes:
        raise OSError(errno.EIO, "a copy was cut short")
