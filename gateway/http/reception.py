"""From the model that a request names to the desk of its casts."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus

from greenroom.gateway.admission import Admission
from greenroom.gateway.directory import Directory
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.desk import Desk
from greenroom.messages.config import Options
from greenroom.messages.control import Bill, Demand, Listing
from greenroom.messages.model import Task


class Reception:
    def __init__(
        self, directory: Directory, admission: Admission, options: Options, tell: Callable[[Demand], None]
    ) -> None:
        self.directory = directory
        self.desks: list[Desk] = []  # Those that take new requests.
        self.refusal: str | None = None  # Why there may be no more.
        self._admission = admission
        self._options = options
        self._tell = tell
        self._visitors: dict[Desk, int] = {}  # Also of those that are closing.
        self._wanted: Counter[str] = Counter()
        self._last_words = ""
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def desk(self, model: str, *tasks: Task) -> AsyncIterator[Desk]:
        """Waits until the model is loaded, and keeps it so. It is a 400 unless it does one of the tasks, if any."""
        if self.refusal:
            raise _unavailable(self.refusal)
        while True:
            listing = self.directory.find(model, tasks)
            with self._wanting(listing):
                if desk := self._open_desk(listing) or await self._wait(listing.name, model, tasks):
                    with self._visiting(desk):
                        yield desk
                    return

    async def staff(self, desk: Desk, dismissed: asyncio.Event) -> None:
        """Sends requests to the desk until it is dismissed, and returns once the last of them has ended."""
        self.desks.append(desk)
        self._visitors[desk] = 0
        self._wake()
        try:
            await dismissed.wait()
        finally:
            self.desks.remove(desk)
            if not self._visitors[desk]:
                del self._visitors[desk]
        while desk in self._visitors:
            await self._changed.wait()

    def update(self, bill: Bill) -> None:
        self.directory.update(bill)
        self._wake()
        for desk in self._visitors:
            if (listing := self.directory.listings[desk.plan.served_name]).status == "failed":
                desk.exchange.cut_short(_why_unavailable(listing))

    def cut_short(self, reason: str) -> None:
        self.refusal = self._last_words = reason
        self._wake()
        for desk in self._visitors:
            desk.exchange.cut_short(reason)

    def _open_desk(self, listing: Listing) -> Desk | None:
        """None until the bill has the task too, since it comes by another link than the news of the cast.

        A model has two desks while a roll changes its fingerprint.
        """
        desks = [desk for desk in self.desks if listing.task and desk.plan.served_name == listing.name]
        return min(desks, key=lambda desk: desk.exchange.router.strain) if desks[1:] else next(iter(desks), None)

    async def _wait(self, name: str, asked: str, tasks: tuple[Task, ...]) -> Desk | None:
        """None if the request named no model, and this one has turned out not to be the one for it."""
        timeout_s = min(filter(None, (self._options.load_timeout, self._options.request_timeout)))
        try:
            with self._admission.waiting():
                async with asyncio.timeout(timeout_s):
                    while (listing := self.directory.find(asked, tasks)).name == name:
                        if self._last_words:
                            raise _unavailable(self._last_words)
                        if desk := self._open_desk(listing):
                            return desk
                        if listing.status == "failed":
                            raise _unavailable(_why_unavailable(listing), "model_failed")
                        await self._changed.wait()
        except TimeoutError:
            reason = f"The model `{name}` was not loaded within {timeout_s:g} s. It may be waiting for memory."
            if timeout_s == self._options.request_timeout:
                raise ApiError(reason, status=HTTPStatus.GATEWAY_TIMEOUT) from None
            raise _unavailable(reason, "model_not_loaded") from None
        return None

    @contextmanager
    def _wanting(self, listing: Listing) -> Iterator[None]:
        """The supervisor hears only of models that unload, since waking it takes a core from the kernels."""
        self._want(listing.name, listing.unloads)
        try:
            yield
        finally:
            self._want(listing.name, -listing.unloads)

    def _want(self, name: str, change: int) -> None:
        before = self._wanted[name]
        self._wanted[name] += change
        if bool(before) != bool(self._wanted[name]):
            self._tell(Demand(tuple(+self._wanted)))

    @contextmanager
    def _visiting(self, desk: Desk) -> Iterator[None]:
        self._visitors[desk] += 1
        try:
            yield
        finally:
            self._visitors[desk] -= 1
            if not (self._visitors[desk] or desk in self.desks):
                del self._visitors[desk]
                self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _why_unavailable(listing: Listing) -> str:
    return f"The model `{listing.name}` is unavailable. {listing.problem}"


def _unavailable(reason: str, code: str | None = None) -> ApiError:
    return ApiError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE, code=code)
