"""Within one machine. The borrower reads the lender's frames through their descriptor, so a page is copied once."""

import errno
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path

import anyio
import msgspec
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from greenroom.actors.kv_manager.ferry.transport import MOST_NOTE_BYTES, KvTransport, Lend
from greenroom.messages.wire import encode

_SIZE_BYTES = 4
_QUESTION_PATIENCE_S = 10.0
_decode_reply = msgspec.msgpack.Decoder(tuple[bytes, list[int]]).decode  # A note, and where each page starts.


class SharedMemory(KvTransport):
    """A question has a connection of its own, and the frames are the borrower's until it hangs up."""

    async def serve(self, moor: Callable[[str], None], lend: Lend) -> None:
        setup = self._setup
        cast = blake2b(encode((setup.options.name, setup.replica)), digest_size=6)  # A socket's path must be short.
        path = Path(setup.run_folder, f"pages-{cast.hexdigest()}")
        with ExitStack() as stack:
            stack.callback(os.close, readable_fd := os.open(f"/proc/self/fd/{setup.frames_fd}", os.O_RDONLY))
            async with await anyio.create_unix_listener(path) as listener:
                moor(str(path))
                await listener.serve(partial(self._answer, lend, readable_fd))

    async def fetch(self, address: str, question: bytes, into: Sequence[memoryview]) -> bytes:
        async with _talk(await anyio.connect_unix(address)) as stream:
            await _send(stream, question)
            try:
                _, (frames_fd,) = await stream.receive_fds(1, 1)
            except ValueError:
                raise OSError(errno.EMFILE, "no descriptor came") from None
            try:
                note, starts = _decode_reply(await _receive(stream))
                await anyio.to_thread.run_sync(_read, frames_fd, starts, into)
            finally:
                os.close(frames_fd)
            return note

    async def _answer(self, lend: Lend, readable_fd: int, connection: UNIXSocketStream) -> None:
        with suppress(OSError):
            async with _talk(connection) as stream:
                with anyio.fail_after(_QUESTION_PATIENCE_S):
                    question = await _receive(stream)
                async with lend(question) as parcel:
                    starts = [self._frames.extent(*one).start for one in parcel.frames]
                    await stream.send_fds(b"\0", [readable_fd])
                    await _send(stream, encode((parcel.note, starts)))
                    await stream.receive()


@asynccontextmanager
async def _talk(stream: UNIXSocketStream) -> AsyncIterator[UNIXSocketStream]:
    try:
        async with stream:
            yield stream
    except (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError):
        raise ConnectionResetError(errno.ECONNRESET, "the other replica hung up") from None


async def _send(stream: UNIXSocketStream, data: bytes) -> None:
    await stream.send(len(data).to_bytes(_SIZE_BYTES) + data)


async def _receive(stream: UNIXSocketStream) -> bytes:
    reader = BufferedByteReceiveStream(stream)
    if (size_bytes := int.from_bytes(await reader.receive_exactly(_SIZE_BYTES))) > MOST_NOTE_BYTES:
        raise OSError(errno.EMSGSIZE, "the other replica's message is too long")
    return await reader.receive_exactly(size_bytes)


def _read(frames_fd: int, starts: list[int], into: Sequence[memoryview]) -> None:
    for start, view in zip(starts, into, strict=False):
        os.preadv(frames_fd, [view], start)
