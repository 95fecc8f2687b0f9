"""Between machines. Pages are encrypted, and go only to a holder of the cluster's key."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

import anyio
import zmq
import zmq.asyncio

from greenroom.actors.kv_manager.ferry.transport import MOST_NOTE_BYTES, KvTransport, Lend
from greenroom.actors.runtime.cluster import own_host
from greenroom.actors.runtime.keyed import keyed_client, keyed_server

_HEARTBEAT_MS = 1000
_SILENCE_MS = 5000  # A link is then taken to be cut. ZMQ's own thread answers, however busy the actor is.
_ENDINGS = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
_monitors = count()


class Tcp(KvTransport):
    """A question has a connection of its own, so giving up on one leaves no late answer for the next."""

    async def serve(self, moor: Callable[[str], None], lend: Lend) -> None:
        def take_questions() -> None:
            while int(server.get(zmq.EVENTS)) & zmq.POLLIN:
                borrower, question, *_ = server.recv_multipart()
                answers.start_soon(answer, borrower, question)

        async def answer(borrower: bytes, question: bytes) -> None:
            with suppress(OSError):
                server.send_multipart([borrower, *await self._pack(lend, question)], copy=False)
            take_questions()  # Sending may have used up the descriptor's signal.

        host = own_host()
        with _opened(keyed_server, zmq.ROUTER, MOST_NOTE_BYTES) as server:
            server.set(zmq.IPV6, ":" in host)
            server.bind(f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0")
            moor(server.get_string(zmq.LAST_ENDPOINT))
            async with anyio.create_task_group() as answers:
                while True:
                    take_questions()
                    await anyio.wait_readable(server.fileno())

    async def fetch(self, address: str, question: bytes, into: Sequence[memoryview]) -> bytes:
        most_bytes = MOST_NOTE_BYTES + max((view.nbytes for view in into), default=0)
        with _opened(keyed_client, zmq.DEALER, most_bytes) as client, _endings_of(client) as endings:
            client.set(zmq.CONNECT_TIMEOUT, _SILENCE_MS)
            client.connect(address)
            client.send(question, zmq.DONTWAIT)
            poller = zmq.asyncio.Poller()
            poller.register(client, zmq.POLLIN)
            poller.register(endings, zmq.POLLIN)
            await poller.poll()
            if not client.poll(0):
                raise ConnectionError(errno.ECONNRESET, "the other replica can't be reached")
            note, *pages = client.recv_multipart(copy=False)
        await anyio.to_thread.run_sync(_unpack, pages, into)
        return note.bytes

    async def _pack(self, lend: Lend, question: bytes) -> list[bytes]:
        """The pages are copied, so that a slow borrower holds no frame."""
        async with lend(question) as parcel:
            views = [self._frames.view(*one) for one in parcel.frames]
            return [parcel.note, *await anyio.to_thread.run_sync(lambda: [bytes(view) for view in views])]


@contextmanager
def _opened(
    make: Callable[[int, int], "zmq.Socket[bytes]"], kind: int, most_bytes: int
) -> Iterator["zmq.Socket[bytes]"]:
    try:
        with make(kind, most_bytes) as socket:
            socket.set(zmq.HEARTBEAT_IVL, _HEARTBEAT_MS)
            socket.set(zmq.HEARTBEAT_TIMEOUT, _SILENCE_MS)
            yield socket
    except zmq.ZMQError as error:
        raise OSError(error.errno, os.strerror(error.errno or errno.EIO)) from None


@contextmanager
def _endings_of(client: "zmq.Socket[bytes]") -> Iterator["zmq.Socket[bytes]"]:
    """ZMQ would connect again in silence, but a lender that has hung up has forgotten the question."""
    with client.get_monitor_socket(_ENDINGS, f"inproc://ferry-{next(_monitors)}") as endings:
        try:
            yield endings
        finally:
            client.disable_monitor()  # Its next event would block ZMQ's thread, with nobody there to take it.


def _unpack(pages: Sequence[zmq.Frame], into: Sequence[memoryview]) -> None:
    for page, view in zip(pages, into, strict=False):
        if len(page) != view.nbytes:
            raise OSError(errno.EPROTO, "a page has the wrong size")
        view[:] = page.buffer
