"""Accepts connections, many at a time.

uvloop accepts one in each pass of its loop. Under load a pass is long, so clients would wait in the kernel's backlog
until it reset them, and never get their 503.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from greenroom.actors.runtime.supervisor.listener import BACKLOG
from greenroom.gateway.http.client import Client, free_descriptors

_MOST_AT_ONCE = 256
_LAST_DESCRIPTORS = 64  # For reaching an actor's replacement. A connection that gets one of these is closed at once.
_PAUSE_S = 0.1


class Door:
    def __init__(self, listener_fd: int, make_client: Callable[[], Client], tls: ssl.SSLContext | None) -> None:
        self._listener = socket.socket(fileno=listener_fd)
        self._make_client = make_client
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._greetings: set[asyncio.Task[None]] = set()
        self._listener.setblocking(False)
        self._listener.listen(BACKLOG)
        self._watch()

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def _watch(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_MOST_AT_ONCE):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of descriptors or memory. The listener stays readable, and would spin the loop.
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_PAUSE_S, self._watch)
                return
            if free_descriptors(connection) <= _LAST_DESCRIPTORS:
                connection.close()
            else:
                self._greetings.add(greeting := self._loop.create_task(self._greet(connection)))
                greeting.add_done_callback(self._greetings.discard)

    async def _greet(self, connection: socket.socket) -> None:
        with suppress(OSError):  # A TLS handshake has failed, or has taken a minute.
            await self._loop.connect_accepted_socket(self._make_client, connection, ssl=self._tls)
