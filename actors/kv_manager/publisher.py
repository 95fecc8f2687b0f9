"""The sockets that routers read KV events from. They drop what a slow reader has no room for, and never wait."""

import asyncio
import mmap
import os
import socket
import time
from collections import deque
from pathlib import Path

import structlog
import zmq
import zmq.asyncio

from greenroom.actors.runtime.core import StartError, Submit
from greenroom.actors.runtime.names import file_name
from greenroom.messages.control import Setup
from greenroom.messages.kv_events import Endpoint, KvEvents, KvEventsConfig, Subscribed
from greenroom.messages.wire import CoreMessage, encode

log = structlog.get_logger()

_RECITAL_INTERVAL_S = 1.0  # One costs as much as the cache is large, and serves all who have come meanwhile.
_REBIND_INTERVAL_S = 5.0
_MOST_INBOUND_BYTES = 8192
_SUBSCRIBE = b"\x01"
_END_OF_REPLAY = (b"", b"\xff" * 8, b"")


def endpoints_of(setup: Setup) -> list[Endpoint]:
    config = setup.options.kv_events_config
    found = config.endpoints(setup.replica) if config else []
    return [one._replace(host=setup.options.host) if one.host == "*" else one for one in found]


def require_free(endpoint: Endpoint) -> None:
    if endpoint.port >= 1 << 16:
        raise StartError(f"--kv-events-config: a replica's port would be {endpoint.port}, which is past 65535")
    if not endpoint.binds:
        return
    try:
        family, host = _resolve(endpoint)
        socket.create_server((host, endpoint.port), family=family).close()
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise StartError(
            f"--kv-events-config: can't listen on {endpoint.host} port {endpoint.port}: {reason}"
        ) from error


class Numbering:
    """It outlives a KV manager, since a router may take a number that it has seen for a repeat, and drop the batch."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(8)
            self._next = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")

    def take(self) -> int:
        self._next[0] += 1
        return self._next[0] - 1


class Publisher:
    def __init__(self, config: KvEventsConfig, setup: Setup, submit: Submit) -> None:
        self._endpoints = [one._replace(host=_resolve(one)[1]) if one.binds else one for one in endpoints_of(setup)]
        self._topic = config.topic.encode()
        self._replica = setup.replica
        self._submit = submit
        self._subscribed = asyncio.Event()
        self._numbers = Numbering(Path(setup.run_folder, f"kv-events-{setup.replica}-{file_name(setup.options.name)}"))
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        # Its own thread, so that no actor's message waits for a router or for the lookup of its name.
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.MAXMSGSIZE, _MOST_INBOUND_BYTES)
        self._live = self._context.socket(zmq.XPUB)  # To a subscriber, it is a PUB.
        self._live.setsockopt(zmq.XPUB_VERBOSE, 1)
        self._live.setsockopt(zmq.SNDHWM, config.hwm)
        self._replay = self._context.socket(zmq.ROUTER)
        self._replay.setsockopt(zmq.SNDHWM, 2 * (config.buffer_steps + 1))  # ZMQ may count half of it as unread.

    async def run(self) -> None:
        """The ports are taken only now, since in a swap the last KV manager has them until this one is on stage."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for outlet, endpoint in zip((self._live, self._replay), self._endpoints, strict=False):
                    tasks.create_task(_open(outlet, endpoint))
                for duty in self._hear_subscribers, self._greet_subscribers, self._serve_replays:
                    tasks.create_task(duty())
        finally:
            self._context.destroy(linger=0)

    def deliver(self, message: CoreMessage) -> None:
        if isinstance(message, KvEvents) and not self._live.closed:
            batch = self._numbers.take(), encode((time.time(), message.events, self._replica))
            self._recent.append(batch)
            self._live.send_multipart(self._frames(*batch), zmq.NOBLOCK)

    def _frames(self, number: int, payload: bytes) -> tuple[bytes, ...]:
        return self._topic, number.to_bytes(8), payload

    async def _hear_subscribers(self) -> None:
        while True:
            note = await self._live.recv()
            if note[:1] == _SUBSCRIBE and self._topic.startswith(note[1:]):
                self._subscribed.set()
            await asyncio.sleep(0)  # A socket that is ready doesn't yield.

    async def _greet_subscribers(self) -> None:
        """A router is never in time for a new KV manager's first events, since it has yet to reconnect."""
        while await self._subscribed.wait():
            self._subscribed.clear()
            self._submit(Subscribed())
            await asyncio.sleep(_RECITAL_INTERVAL_S)

    async def _serve_replays(self) -> None:
        while True:
            match await self._replay.recv_multipart():
                case [asker, b"", start] if len(start) == 8:
                    first = int.from_bytes(start)
                    for batch in [batch for batch in self._recent if batch[0] >= first]:
                        await self._replay.send_multipart((asker, b"", *self._frames(*batch)))
                        await asyncio.sleep(0)
                    await self._replay.send_multipart((asker, b"", *_END_OF_REPLAY))
            await asyncio.sleep(0)


async def _open(outlet: zmq.asyncio.Socket, endpoint: Endpoint) -> None:
    """A port that was taken while the KV manager was being replaced costs only the events."""
    host, port, binds = endpoint
    outlet.setsockopt(zmq.IPV6, ":" in host)
    address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    while True:
        try:
            (outlet.bind if binds else outlet.connect)(address)
            return
        except zmq.ZMQError as error:
            log.error("can't publish KV events", address=address, reason=error.strerror)
        await asyncio.sleep(_REBIND_INTERVAL_S)


def _resolve(endpoint: Endpoint) -> tuple[socket.AddressFamily, str]:
    """ZMQ binds to no name. As for the HTTP port, IPv4 goes first."""
    found = socket.getaddrinfo(endpoint.host or None, endpoint.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    return min((family, str(address[0])) for family, *_, address in found)
