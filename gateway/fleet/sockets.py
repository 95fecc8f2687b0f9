"""Packets on keyed ZMQ sockets. Nothing here waits: what can't be sent at once is lost, and its line sends it again."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import zmq

from greenroom.actors.runtime.keyed import adopt_listener, keyed_client, keyed_server
from greenroom.gateway.fleet.line import FRAME_BYTES, WINDOW_FRAMES
from greenroom.messages.base import UNREADABLE
from greenroom.messages.sessions import Packet
from greenroom.messages.wire import decode_packet, encode

_EVENTS, _POLLIN, _NOBLOCK, _MORE = zmq.EVENTS, int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_MAX_PACKET_BYTES = 2 * FRAME_BYTES
_QUEUE_PACKETS = 2 * WINDOW_FRAMES
_PACKETS_A_TURN = 32  # Then the other sockets, and the clients, have theirs.
_LAST_WORDS_MS = 100


class _Watched:
    """A socket whose arrivals are handed over by the event loop. An error in that goes to `failed`."""

    def __init__(self, socket: "zmq.Socket[bytes]", failed: "asyncio.Future[None]") -> None:
        socket.set(zmq.SNDHWM, _QUEUE_PACKETS)
        self._socket = socket
        self._failed = failed
        self._loop = failed.get_loop()
        self._due = False
        self._loop.add_reader(socket.fileno(), self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close(_LAST_WORDS_MS)

    def _receive(self) -> None:
        raise NotImplementedError

    def _has_arrival(self) -> bool:
        return not self._socket.closed and bool(cast(int, self._socket.get(_EVENTS)) & _POLLIN)

    def _look_again(self) -> None:
        """The descriptor tells only of changes, and any use of the socket may swallow that news."""
        if not self._due and self._has_arrival():
            self._due = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._due = True
        try:
            for _ in range(_PACKETS_A_TURN):
                if not self._has_arrival():
                    self._due = False
                    return
                self._receive()
            self._loop.call_soon(self._read)
        except Exception as error:
            if not self._failed.done():
                self._failed.set_exception(error)


class NodeSocket(_Watched):
    """To every front."""

    def __init__(self, listener_fd: int, take: Callable[[bytes, Packet], None], failed: "asyncio.Future[None]") -> None:
        super().__init__(keyed_server(zmq.ROUTER, _MAX_PACKET_BYTES), failed)
        self._take = take
        adopt_listener(self._socket, listener_fd)
        self._look_again()

    def send(self, route: bytes, packet: Packet) -> None:
        if not self._socket.closed:
            self._socket.send(route, _MORE)
            self._socket.send(encode(packet), _NOBLOCK)
            self._look_again()

    def _receive(self) -> None:
        route, *parts = self._socket.recv_multipart()
        if packet := _decode(parts[0]):
            self._take(route, packet)


class FrontSocket(_Watched):
    """To one node. It takes two descriptors."""

    def __init__(self, address: str, take: Callable[[Packet], None], failed: "asyncio.Future[None]") -> None:
        super().__init__(keyed_client(zmq.DEALER, _MAX_PACKET_BYTES), failed)
        self._take = take
        with suppress(zmq.ZMQError):  # An address that is none is one that doesn't answer.
            self._socket.connect(address)

    def send(self, packet: Packet) -> None:
        with suppress(zmq.Again):
            self._socket.send(encode(packet), _NOBLOCK)
        self._look_again()

    def _receive(self) -> None:
        if packet := _decode(self._socket.recv()):
            self._take(packet)


class NoSocket:
    """In place of one that couldn't be had, as when descriptors have run out. The next call tries again."""

    def send(self, packet: Packet) -> None:
        pass

    def close(self) -> None:
        pass


def connect(failed: "asyncio.Future[None]", address: str, take: Callable[[Packet], None]) -> FrontSocket | NoSocket:
    try:
        return FrontSocket(address, take, failed)
    except zmq.ZMQError:
        return NoSocket()


def _decode(data: bytes) -> Packet | None:
    try:
        packet: Packet = decode_packet(data)
    except UNREADABLE:
        return None
    return packet
