"""A KV manager's end of a transport. What it learns reaches the core as messages, so a replay needs no peer."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count, takewhile
from weakref import WeakValueDictionary

import anyio
import msgspec
import structlog
from xxhash import xxh3_128

from greenroom.actors.kv_manager.ferry.shm import SharedMemory
from greenroom.actors.kv_manager.ferry.tcp import Tcp
from greenroom.actors.kv_manager.ferry.transport import KvTransport, Parcel
from greenroom.actors.kv_manager.tree import page_identity
from greenroom.actors.runtime.core import Submit
from greenroom.actors.runtime.mover import Frames
from greenroom.messages.base import UNREADABLE
from greenroom.messages.config import KvTransportName
from greenroom.messages.control import Setup
from greenroom.messages.handoff import Ask, Borrow, Fetch, Fetched, Lent, Manifest, Moored, Question, Returned
from greenroom.messages.model import Pool
from greenroom.messages.plan import Plan
from greenroom.messages.wire import CoreMessage, encode

log = structlog.get_logger()

TRANSPORTS: dict[KvTransportName, type[KvTransport]] = {"shm": SharedMemory, "tcp": Tcp}

SEEK_PATIENCE_S = 60.0  # Its answer waits behind the lender's steps, which take seconds for a large model on a CPU.
READ_PATIENCE_S = 10.0  # For one batch, behind which the borrower's other restores wait.
_MOST_SEEKS = 32  # With one lender at a time, since each has a connection. There is only ever one read.


class Ferry:
    def __init__(self, setup: Setup, plan: Plan, submit: Submit) -> None:
        assert setup.options.kv_transport
        self._plan = plan
        self._submit = submit
        self._identity = page_identity(plan)
        self._frames = Frames(setup.frames_fd, plan)
        self._transport = TRANSPORTS[setup.options.kv_transport](setup, self._frames)
        self._orders: asyncio.Queue[Fetch] = asyncio.Queue()
        self._turns: WeakValueDictionary[tuple[str, bool], anyio.Semaphore] = WeakValueDictionary()
        self._tickets = count(1)
        self._loans: dict[int, asyncio.Future[Lent]] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            if self._plan.tiering.role == "prefill":
                tasks.start_soon(self._transport.serve, lambda address: self._submit(Moored(address)), self._lend)
            while True:
                tasks.start_soon(self._carry_out, await self._orders.get())

    def deliver(self, message: CoreMessage) -> None:
        match message:
            case Fetch():
                self._orders.put_nowait(message)
            case Lent() if (loan := self._loans.get(message.ticket)) and not loan.done():
                loan.set_result(message)

    async def _carry_out(self, order: Fetch) -> None:
        turns = self._turns.setdefault((order.address, bool(order.frames)), anyio.Semaphore(_MOST_SEEKS))
        try:
            with anyio.fail_after(_patience_s(order.ask)):
                async with turns:
                    fetched = await self._fetch(order)
        except (OSError, *UNREADABLE) as error:
            cause = "it took too long" if isinstance(error, TimeoutError) else str(error)
            log.warning("pages could not be fetched, and will be computed", cause=cause)
            fetched = Fetched(order.ticket, failed=True)
        self._submit(fetched)

    async def _fetch(self, order: Fetch) -> Fetched:
        keys = order.ask.keys
        views = [self._frames.view(*place) for place in self._places(keys, order.frames)]
        note = await self._transport.fetch(order.address, encode(Question(self._identity, order.ask)), views)
        manifest = msgspec.msgpack.decode(note, type=Manifest)
        if manifest.refusal:
            raise OSError(manifest.refusal)
        if order.ask.seeks_for:
            return Fetched(order.ticket, manifest.found)
        checksums = await anyio.to_thread.run_sync(self._checksums, keys, views[: len(manifest.checksums)])
        sound = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(checksums, manifest.checksums, strict=False))))
        if damaged := sound < len(manifest.checksums):
            log.warning("pages arrived damaged, and will be computed")
        return Fetched(order.ticket, keys[:sound], failed=damaged)

    @asynccontextmanager
    async def _lend(self, data: bytes) -> AsyncIterator[Parcel]:
        if not (ask := self._read(data)):
            yield Parcel(encode(Manifest(refusal="the replica that has them runs another model or other software")))
            return
        ticket = next(self._tickets)
        self._loans[ticket] = loan = asyncio.get_running_loop().create_future()
        self._submit(Borrow(ticket, ask))
        try:
            with anyio.fail_after(_patience_s(ask)):
                lent = await loan
                places = self._places(lent.found, lent.frames)
                views = [self._frames.view(*place) for place in places]
                checksums = await anyio.to_thread.run_sync(self._checksums, lent.found, views)
                yield Parcel(encode(Manifest(lent.found, checksums)), places)
        finally:
            del self._loans[ticket]
            self._submit(Returned(ticket))

    def _read(self, data: bytes) -> Ask | None:
        """Returns None unless it is of pages like this cast's."""
        try:
            question = msgspec.msgpack.decode(data, type=Question)
        except UNREADABLE:
            return None
        groups = len(self._plan.model.cache_groups)
        fits = question.identity == self._identity and all(key and key[-1] < groups for key in question.ask.keys)
        return question.ask if fits else None

    def _places(self, keys: Sequence[bytes], frames: Sequence[int]) -> list[tuple[Pool, int]]:
        groups = self._plan.model.cache_groups
        return [(groups[key[-1]].pool, frame) for key, frame in zip(keys, frames, strict=False)]

    def _checksums(self, keys: Sequence[bytes], pages: Sequence[memoryview]) -> tuple[bytes, ...]:
        hashes = [xxh3_128(self._identity + key) for key in keys[: len(pages)]]
        for checksum, page in zip(hashes, pages, strict=True):
            checksum.update(page)
        return tuple(checksum.digest() for checksum in hashes)


def _patience_s(ask: Ask) -> float:
    return SEEK_PATIENCE_S if ask.seeks_for else READ_PATIENCE_S
