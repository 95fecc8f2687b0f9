"""A channel for small control messages: between the supervisor and a child, or a debug command."""

import os
import socket
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import anyio

from greenroom.messages.base import UNREADABLE, Message
from greenroom.messages.control import Refused
from greenroom.messages.wire import decode_message, encode

_MAX_MESSAGE_BYTES = 1 << 18
_MAX_DESCRIPTORS = 6  # A Fork's link, board, frames and arena.


class Link:
    """A sequenced-packet socket. Unlike ZMQ, it tells when the other end has gone, and it carries descriptors."""

    def __init__(self, channel: socket.socket, *, patient: bool = True) -> None:
        """The supervisor's ends aren't `patient`: no child or command can make it wait."""
        self.socket = channel
        self._flags = 0 if patient else socket.MSG_DONTWAIT

    @classmethod
    def pair(cls) -> tuple[Self, socket.socket]:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(ours, patient=False), theirs

    @classmethod
    def inherit(cls, fd: int) -> Self:
        return cls(socket.socket(fileno=fd))

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Does nothing if the other end has gone. If its queue is full, waits or raises BlockingIOError."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        if self.socket.fileno() >= 0:
            with suppress(ConnectionError):
                self.socket.sendmsg([encode(message)], rights, socket.MSG_NOSIGNAL | self._flags)

    def wait(self) -> tuple[Message | None, list[int]]:
        """Block for the next message and its descriptors. None means that the other end has gone."""
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
        except ConnectionError:
            return None, []
        for fd in fds:
            os.set_inheritable(fd, False)
        try:
            return (decode_message(data) if data else None), fds
        except UNREADABLE as error:
            return Refused(f"the other side speaks another message version ({error})"), fds

    async def receive(self) -> Message | None:
        return (await self.receive_with_fds())[0]

    async def receive_with_fds(self) -> tuple[Message | None, list[int]]:
        with suppress(anyio.ClosedResourceError):
            if self.socket.fileno() >= 0:
                await anyio.wait_readable(self.socket)
        return self.wait() if self.socket.fileno() >= 0 else (None, [])

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            with suppress(RuntimeError):  # With no event loop, nobody is waiting to be told.
                anyio.notify_closing(self.socket)
            self.socket.close()
