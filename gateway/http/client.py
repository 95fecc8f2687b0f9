"""One client's connection, which may not idle or stall for long."""

import asyncio
import math
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from aiohttp import web

_SPARE_DESCRIPTORS = 256  # A connection that gets one of these is answered with 503.
_MOST_UNSENT_BYTES = 128 << 10  # In the kernel, which would otherwise keep megabytes for each stalled reader.


def free_descriptors(connection: socket.socket) -> int:
    """A connection gets the lowest free descriptor, so its number tells how many were in use."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - connection.fileno()


class Client(web.RequestHandler):
    def __init__(self, server: web.Server, patience_s: float) -> None:
        # aiohttp's wait for the next request ends only with whole headers, so it bounds a trickle of them too.
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=patience_s,
            access_log=None,  # type: ignore[arg-type]  # As aiohttp's own runner passes it.
        )
        self.is_one_too_many = False
        self.admits: Callable[[int], bool] | None = None  # Is asked about each run of bytes, before aiohttp has it.

    @staticmethod
    def of(request: web.Request) -> "Client":
        assert isinstance(request.protocol, Client)
        return request.protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        self.is_one_too_many = free_descriptors(connection) <= _SPARE_DESCRIPTORS
        if transport.get_extra_info("sslcontext"):
            # TLS shows nothing of the socket's buffer below it, but holds a write back while that one is full.
            cast(asyncio.Transport, transport).set_write_buffer_limits(high=1)
        with suppress(OSError):  # A private server's Unix socket has neither.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
            # Only the kernel sees whether a client is still taking what was written.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, math.ceil(self.keepalive_timeout * 1000))

    def data_received(self, data: bytes) -> None:
        if self.admits is None or self.admits(len(data)):
            super().data_received(data)
