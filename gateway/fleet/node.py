"""A node's gateway: the ledgers, with a switchboard in front of them where another gateway has HTTP."""

import asyncio
import math
import secrets
from collections.abc import Callable
from pathlib import Path

from greenroom.actors.runtime.core import Front, SharedFront, Submit
from greenroom.gateway.fleet.files import StoreShelves
from greenroom.gateway.fleet.line import BEAT_S, patience_beats
from greenroom.gateway.fleet.sockets import NodeSocket
from greenroom.gateway.fleet.switchboard import Switchboard
from greenroom.gateway.ledger import Ledger
from greenroom.messages.cast import Drain
from greenroom.messages.control import Bill, Demand, Setup
from greenroom.messages.plan import Plan
from greenroom.messages.sessions import Nodes, Packet
from greenroom.messages.wire import CoreMessage

_POLL_S = 0.05
_LINGER_S = 0.5  # With no request, before a drain ends. One that comes later still is moved by its front.
_LAST_WORDS_S = 0.1


class NodeGateway(Ledger):
    @classmethod
    def shared_front(cls, setup: Setup, tell: Callable[[Demand], None]) -> SharedFront:
        return NodeFront(setup)


class NodeFront:
    """Fronts hold all that matters of each request. So a gateway that is swapped out just hangs up."""

    def __init__(self, setup: Setup) -> None:
        self._listener_fd = setup.listener_fd
        self._loop = asyncio.get_running_loop()
        self._socket: NodeSocket | None = None
        self._flush_due = False
        self._dismissed: asyncio.Future[None] = self._loop.create_future()
        self._failed: asyncio.Future[None] = self._loop.create_future()
        self._deadline_s = math.inf
        shelves, patience = StoreShelves(Path(setup.run_folder), self.flush_soon), setup.options.hang_timeout
        self.switchboard = Switchboard(self._transmit, shelves, secrets.randbits(48), patience_beats(patience))

    async def run(self) -> None:
        self._socket = NodeSocket(self._listener_fd, self._take, self._failed)
        async with asyncio.TaskGroup() as tasks:
            beating = tasks.create_task(self._keep_beating())
            await self._dismissed
            await self._finish_open_requests()
            beating.cancel()
        self.switchboard.flush()
        self.switchboard.hang_up()
        self._socket.close()
        await asyncio.sleep(_LAST_WORDS_S)

    def hear(self, news: Bill | Drain | Nodes) -> None:
        if isinstance(news, Drain):
            self._deadline_s = min(self._deadline_s, self._loop.time() + (news.grace_s or 0.0))
            if not self._dismissed.done():
                self._dismissed.set_result(None)
                self.switchboard.drain()
                self.flush_soon()

    def welcome(self, setup: Setup, plan: Plan, submit: Submit) -> Front:
        self.switchboard.offer(setup.replica, plan, submit)
        return _Extension(self, setup.replica)

    def flush_soon(self) -> None:
        """So the tokens of one step go in one frame."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        try:
            self.switchboard.flush()
        except Exception as error:
            if not self._failed.done():
                self._failed.set_exception(error)
        self._flush_due = False

    def _transmit(self, route: bytes, packet: Packet) -> None:
        if self._socket:
            self._socket.send(route, packet)

    def _take(self, route: bytes, packet: Packet) -> None:
        self.switchboard.take(route, packet)
        self.flush_soon()

    async def _keep_beating(self) -> None:
        while not self._failed.done():
            self.switchboard.beat()
            self.switchboard.flush()
            await asyncio.wait([self._failed], timeout=BEAT_S)
        await self._failed

    async def _finish_open_requests(self) -> None:
        busy_s = self._loop.time()
        while (now_s := self._loop.time()) < self._deadline_s:
            busy_s = now_s if self.switchboard.stays else busy_s
            if now_s > busy_s + _LINGER_S and all(one.line.settled for one in self.switchboard.sessions.values()):
                return
            await asyncio.sleep(_POLL_S)


class _Extension:
    """The front of one cast's ledger."""

    def __init__(self, node: NodeFront, cast: int) -> None:
        self._node = node
        self._cast = cast
        self._dismissed = asyncio.Event()

    async def run(self) -> None:
        try:
            await self._dismissed.wait()
        finally:
            self._node.switchboard.withdraw(self._cast)

    def deliver(self, message: CoreMessage) -> None:
        if isinstance(message, Drain):
            self._dismissed.set()
        else:
            self._node.switchboard.hear(self._cast, message)
            self._node.flush_soon()
