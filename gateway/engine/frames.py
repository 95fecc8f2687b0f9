"""Between an Engine and its gateway: lists of messages, each list behind its length."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

import msgspec

from greenroom.messages.requests import Cancel, Delta, Encoded, Failed, Request
from greenroom.messages.wire import encode

News = Encoded | Delta | Failed
Relayed = Request | Cancel | News

REHEARSAL = "rehearsal-"  # A request whose id starts so is checked and tokenized, and goes no further.

_LENGTH_BYTES = 8
_decode = msgspec.msgpack.Decoder(list[Relayed]).decode


def write_frame(writer: asyncio.StreamWriter, messages: Sequence[Relayed]) -> None:
    if messages and not writer.is_closing():
        data = encode(messages)
        writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def read_frames(reader: asyncio.StreamReader) -> AsyncIterator[list[Relayed]]:
    """Ends when the other side has gone."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield _decode(await reader.readexactly(length))
