"""The one asyncio shell that does the I/O for every actor's core."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import msgspec
import structlog

from greenroom.actors.runtime.core import Core, Front, Outside, Send, Submit
from greenroom.actors.runtime.journal import Recorder
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.mailroom import Mailroom
from greenroom.actors.runtime.transport import Transport
from greenroom.actors.runtime.witness import Witness
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Cue, Drain, Member, Roster
from greenroom.messages.control import Inspect, Setup, Tapped, Taps
from greenroom.messages.requests import Delta
from greenroom.messages.sightings import Sighting
from greenroom.messages.wire import CENSUS_MESSAGES, CoreMessage, Envelope, decode_envelope, encode

log = structlog.get_logger()

_PROBE_INTERVAL_S = 1.0


class Shell:
    def __init__(
        self, core: Core[Any], setup: Setup, link: Link, address: str, front: Callable[[Submit], Front | None]
    ) -> None:
        self.on_stage = anyio.Event()
        self._core = core
        self._setup = setup
        self._link = link
        self._transport = Transport(address)
        self._mailroom = Mailroom(core.actor, self._transmit)
        self._front = front(self._turn)
        self._recorder = Recorder(core, setup) if setup.options.record else None
        self._witness = Witness(core.actor) if setup.options.otlp_traces_endpoint else None
        self._taps: Sequence[str] = ()
        self._posted = anyio.Event()

    async def run(self) -> None:
        """Stand by until cued, then act until the supervisor goes or the front has drained."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(
                self._transport.listen, lambda data: self._open(decode_envelope(data)), self._core.envelopes_at_once
            )
            tasks.start_soon(self._probe_quiet_edges)
            tasks.start_soon(self._serve_clients, tasks.cancel_scope)
            while message := await self._link.receive():
                self._obey(message)
            tasks.cancel_scope.cancel()
        self._transport.close()
        self._link.close()
        if self._recorder:
            self._recorder.close()

    async def _probe_quiet_edges(self) -> None:
        while True:
            await self._posted.wait()
            await anyio.sleep(_PROBE_INTERVAL_S)
            if not self._mailroom.probe():
                self._posted = anyio.Event()

    async def _serve_clients(self, scope: anyio.CancelScope) -> None:
        if self._front:
            await self.on_stage.wait()
            await self._front.run()
            scope.cancel()

    def _obey(self, message: Message) -> None:
        self._core.board.advance()
        match message:
            case Cue():
                self._mailroom.epoch = message.epoch
                structlog.contextvars.bind_contextvars(epoch=message.epoch)
                self._turn(message)
            case Roster():
                early = self._mailroom.recast(message)
                self._turn(message)
                for envelope in early:
                    self._open(envelope)
                self.on_stage.set()
                self._close_unused_outlets()
            case Drain():
                self._turn(message)
            case Taps():
                self._taps = message.addresses
                self._close_unused_outlets()
            case Inspect():
                self._transport.reply(message.address, encode(self._core.snapshot()))

    def _open(self, envelope: Envelope) -> None:
        messages = self._mailroom.open(envelope)
        if self._witness and messages and isinstance(messages[0], Sighting):  # They have posts of their own.
            self._dispatch(self._witness.pass_on(messages, self._core.roster))
        elif messages:
            self._turn(*messages)

    def _turn(self, *messages: CoreMessage) -> None:
        if self._setup.options.log_level == "debug":
            _log_requests(messages)
        if self._recorder:
            self._recorder.received(messages)
        sends = self._core.handle(*messages)
        if self._recorder:
            self._recorder.sent(sends)
        if self._witness:
            self._dispatch(self._witness.watch(messages, sends, self._core.roster, time.time_ns()))
        for to, message, _ in sends:
            if isinstance(to, Actor) and type(message) not in CENSUS_MESSAGES:
                self._core.board.count_sent(to)
        self._dispatch(sends)
        if self._taps:
            self._copy_to_taps(sends)

    def _dispatch(self, sends: list[Send]) -> None:
        self._mailroom.post(sends)
        for to, message, _ in sends:
            if to is Outside.SUPERVISOR:
                self._link.send(message)
            elif isinstance(to, Outside) and self._front:
                self._front.deliver(message)

    def _transmit(self, peer: Member, envelope: Envelope) -> None:
        self._transport.send(peer.address, encode(envelope))
        self._posted.set()

    def _copy_to_taps(self, sends: list[Send]) -> None:
        cast = self._setup.label, self._setup.replica_label
        for to, message, _ in sends:
            data = encode(Tapped(time.time_ns(), self._core.actor, to, msgspec.Raw(encode(message)), *cast))
            for address in self._taps:
                self._transport.offer(address, data)

    def _close_unused_outlets(self) -> None:
        self._transport.keep_only([*(member.address for member in self._core.roster.members), *self._taps])


def _log_requests(messages: Sequence[CoreMessage]) -> None:
    for message in messages:
        if hasattr(message, "id") and not (isinstance(message, Delta) and message.index):
            log.debug("received", message=type(message).__name__, request_id=message.id)
