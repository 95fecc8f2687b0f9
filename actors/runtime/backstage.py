"""Threads for work that may be slow, so that one request's can't hold up a core.

The work must be a pure function. Only the news that it is done is a message, so a journal has all that depends on
timing. In a replay no thread runs, and the core does the work itself when it asks for the result.
"""

import asyncio
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, Self, TypeVar

from greenroom.actors.runtime.core import Submit
from greenroom.messages.backstage import Landed, Prepared, Slow, Timed
from greenroom.messages.cast import Suspect
from greenroom.messages.wire import CoreMessage

Result = TypeVar("Result")

_THREADS = 8
_NICENESS = 5  # The kernels' threads go first.
_SLOW_S = 0.005
_LINE_PATIENCE_S = 60.0


class Backstage:
    def __init__(self) -> None:
        self._submit: Submit | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._news: asyncio.Queue[Landed | Prepared | Slow | Timed] = asyncio.Queue()
        self._threads = ThreadPoolExecutor(_THREADS, "backstage", initializer=_step_back)
        self._lines: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "line", initializer=_step_back)
        )
        self._watcher = ThreadPoolExecutor(1, "watcher")
        self._started: dict[int, tuple[str, Future[Any]]] = {}

    def attach(self, submit: Submit) -> Self:
        self._submit = submit
        return self

    async def run(self) -> None:
        assert self._submit
        self._loop = asyncio.get_running_loop()
        while True:
            self._submit(await self._news.get())

    def deliver(self, message: CoreMessage) -> None:
        """A core calls `start`, and sends nothing here."""

    def start(self, request_id: str, ticket: int, work: Callable[[], object]) -> None:
        """A Prepared follows, upon which the core must call `finish` or `drop`."""
        if self._submit is None:
            return
        loop = asyncio.get_running_loop()

        def work_and_tell() -> object:
            started_s = time.thread_time()
            try:
                return work()
            finally:
                news = Prepared(request_id, ticket, time.thread_time() - started_s > _SLOW_S)
                loop.call_soon_threadsafe(self._news.put_nowait, news)

        self._started[ticket] = request_id, self._threads.submit(work_and_tell)

    def line_up(self, line: str, request_id: str, ticket: int, work: Callable[[], object]) -> None:
        """Like `start`, but the line has one thread of its own, and its work goes in order.

        Work that takes far too long has its Prepared early. The core then waits in `finish`, where a hang is noticed
        and blamed on the right request. The news may come again if the work ends after all.
        """
        if self._submit is None:
            return
        loop = asyncio.get_running_loop()

        def tell() -> None:
            if ticket in self._started:
                self._news.put_nowait(Prepared(request_id, ticket))

        def work_with_a_deadline() -> object:
            loop.call_soon_threadsafe(loop.call_later, _LINE_PATIENCE_S, tell)
            return work()

        future = self._lines[line].submit(work_with_a_deadline)
        self._started[ticket] = request_id, future
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(tell))

    def call_off(self, ticket: int) -> None:
        """Work in a line is left undone, unless it has begun. Its Prepared comes either way, and then `see_out`."""
        if started := self._started.get(ticket):
            started[1].cancel()

    def see_out(self, ticket: int) -> None:
        """Waits like `finish`, since work that nobody wants still holds up its line."""
        if (started := self._started.pop(ticket, None)) and not started[1].cancelled():
            wait([started[1]])

    def finish(self, ticket: int, work: Callable[[], Result]) -> Result:
        """Returns or raises what the work did."""
        started = self._started.pop(ticket, None)
        return started[1].result() if started else work()

    def wait_for(self, tickets: Iterable[int]) -> None:
        wait([self._started[ticket][1] for ticket in tickets if ticket in self._started])

    def drop(self, ticket: int) -> None:
        if started := self._started.pop(ticket, None):
            started[1].cancel()

    def watch(self, wait: Callable[[], Result], news: Landed) -> Callable[[], Result]:
        """For work that goes on elsewhere. Returns a wait to use instead, which the news says will no longer block."""
        if self._submit is None:
            return wait
        loop, future = asyncio.get_running_loop(), self._watcher.submit(wait)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(self._news.put_nowait, news))
        return future.result

    def between_turns(self, deed: Callable[[], None]) -> None:
        """For any thread. The core's does the deed once it is free, as it is until its cue."""
        if self._loop:
            self._loop.call_soon_threadsafe(deed)
        else:
            deed()

    def do_now(self, request_id: str, work: Callable[[], Result]) -> Result:
        """For work that is usually quick. A Slow follows if it wasn't."""
        started_s = time.thread_time()
        result = work()
        if time.thread_time() - started_s > _SLOW_S:
            self.tell(Slow(request_id))
        return result

    def tell(self, news: Slow | Timed) -> None:
        """The core gets it in a later turn."""
        if self._submit:
            self._news.put_nowait(news)

    def suspects(self) -> list[Suspect]:
        """The requests that the threads are working on."""
        return [Suspect(request_id) for request_id, _ in islice(self._started.values(), _THREADS)]


def _step_back() -> None:
    thread = threading.get_native_id()  # Linux keeps a niceness for each thread.
    os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
