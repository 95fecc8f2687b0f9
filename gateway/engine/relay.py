"""An Engine's gateway: the ledger, with a front that passes messages on as they are."""

import asyncio
import socket
from collections.abc import Callable

from greenroom.actors.runtime.core import Front, SharedFront, Submit
from greenroom.gateway.engine.frames import REHEARSAL, News, read_frames, write_frame
from greenroom.gateway.ledger import Ledger
from greenroom.messages.cast import Drain
from greenroom.messages.control import Bill, Demand, Setup
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Encoded
from greenroom.messages.sessions import Nodes
from greenroom.messages.wire import CoreMessage


class RelayGateway(Ledger):
    @classmethod
    def shared_front(cls, setup: Setup, tell: Callable[[Demand], None]) -> SharedFront:
        return RelayFront(setup.listener_fd)

    def receive(self, message: CoreMessage) -> None:
        if isinstance(message, Encoded) and message.id.startswith(REHEARSAL):
            message = Encoded(message.id, job=None)
        super().receive(message)


class RelayFront:
    """It has one cast, and one client that outlives it. So it needn't drain: the Engine asks its successor again."""

    def __init__(self, listener_fd: int) -> None:
        self._listener_fd = listener_fd
        self._dismissed = asyncio.Event()

    async def run(self) -> None:
        await self._dismissed.wait()

    def hear(self, news: Bill | Drain | Nodes) -> None:
        if isinstance(news, Drain):
            self._dismissed.set()

    def welcome(self, setup: Setup, plan: Plan, submit: Submit) -> Front:
        return Relay(self._listener_fd, submit)


class Relay:
    def __init__(self, listener_fd: int, submit: Submit) -> None:
        self._listener_fd = listener_fd
        self._submit = submit
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[News] = []

    def deliver(self, message: CoreMessage) -> None:
        if isinstance(message, News):
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._flush)
            self._unsent.append(message)

    async def run(self) -> None:
        listener = socket.socket(fileno=self._listener_fd)
        listener.setblocking(False)
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            reader, self._writer = await asyncio.open_unix_connection(sock=connection)
            async for messages in read_frames(reader):
                self._submit(*messages)
            self._writer.close()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if self._writer:
            write_frame(self._writer, unsent)
