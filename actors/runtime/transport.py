"""The ZMQ sockets of one actor.

Each incarnation binds an address of its own, so nothing queued for a dead actor can reach its successor, and no
reconnection is waited for.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import cast

import zmq

_EVENTS, _POLLIN = zmq.EVENTS, int(zmq.POLLIN)
_TAP_QUEUE_MESSAGES = 10_000
_REPLY_LINGER_MS = 10_000


class Transport:
    def __init__(self, address: str) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()  # One for all of a gateway's ledgers.
        self._context.setsockopt(zmq.LINGER, 0)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(address)
        self._outlets: dict[str, zmq.Socket[bytes]] = {}

    def send(self, address: str, data: bytes) -> None:
        """Never blocks or drops. What bounds the queue is admission, and the replacing of a peer that hangs."""
        self._outlet(address, queue_messages=0).send(data)

    def offer(self, address: str, data: bytes) -> None:
        """For onlookers: one that falls behind misses messages, and slows nobody."""
        with suppress(zmq.Again):
            self._outlet(address, _TAP_QUEUE_MESSAGES).send(data, zmq.NOBLOCK)

    def reply(self, address: str, data: bytes) -> None:
        """For a debug command that wants one answer, and for which no socket should be kept."""
        with self._context.socket(zmq.PUSH) as outlet:
            outlet.setsockopt(zmq.LINGER, _REPLY_LINGER_MS)
            outlet.connect(address)
            outlet.send(data)

    def keep_only(self, addresses: Iterable[str]) -> None:
        for address in self._outlets.keys() - set(addresses):
            self._outlets.pop(address).close()

    def close(self) -> None:
        self.keep_only(())
        self._inbox.close()

    async def listen(self, take: Callable[[bytes], None], at_once: int = 1) -> None:
        """Hands over each arrival until cancelled, or until `take` raises. The loop gets a pass after `at_once`.

        This is a bare callback because an actor wakes with cold caches, on a core that it takes from the kernels, and
        pays for every line of code that it runs. zmq.asyncio has worse faults: a busy receive there never yields, and
        a cancelled one can lose a message.
        """
        loop, signal_fd = asyncio.get_running_loop(), self._inbox.fileno()
        ended: asyncio.Future[None] = loop.create_future()
        recv, getsockopt = self._inbox.recv, self._inbox.get

        def take_some() -> None:
            for _ in range(at_once):
                if ended.done() or not cast(int, getsockopt(_EVENTS)) & _POLLIN:
                    return
                try:
                    take(recv())
                except Exception as error:
                    ended.set_exception(error)
            if cast(int, getsockopt(_EVENTS)) & _POLLIN:  # The descriptor won't tell of these again.
                loop.call_soon(take_some)

        loop.add_reader(signal_fd, take_some)
        loop.call_soon(take_some)
        try:
            await ended
        finally:
            loop.remove_reader(signal_fd)

    def _outlet(self, address: str, queue_messages: int) -> zmq.Socket[bytes]:
        if address not in self._outlets:
            self._outlets[address] = outlet = self._context.socket(zmq.PUSH)
            outlet.setsockopt(zmq.SNDHWM, queue_messages)
            outlet.connect(address)
        return self._outlets[address]
