"""What an OpenAI-compatible server sends back: its events, and its errors as text for a terminal."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

from greenroom.gateway.cli.printable import printable


class Refusal(Exception):
    """The server answered with an error. The message is fit for a terminal."""


class Event(NamedTuple):
    id: str | None
    data: dict[str, Any] | None  # None ends the stream.


async def read_events(reply: aiohttp.ClientResponse) -> AsyncIterator[Event]:
    """Raises Refusal for an error, whether it is the reply's status or comes in the stream."""
    if reply.status != HTTPStatus.OK:
        raise Refusal(f"HTTP {reply.status}: {error_message(await reply.read())}")
    fields: dict[bytes, list[bytes]] = {}
    async for line in reply.content:
        if line := line.rstrip(b"\r\n"):
            name, _, value = line.partition(b":")
            fields.setdefault(name, []).append(value.strip())
            continue
        if failure := fields.get(b"error"):  # As llama.cpp reports one.
            raise Refusal(error_message(failure[0]))
        if data := b"\n".join(fields.get(b"data", ())):
            event_id = fields[b"id"][-1].decode(errors="replace") if b"id" in fields else None
            yield Event(event_id, None if data == b"[DONE]" else _document(data))
        fields = {}


def error_message(body: bytes) -> str:
    message: Any = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        message = json.loads(body)
        message = message.get("error", message) if isinstance(message, dict) else message
        message = message["message"]
    return " ".join(printable(str(message)).split())[:500]


def cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "the connection was refused"
    return " ".join(printable(str(error)).split())[:500] or type(error).__name__


def _document(data: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(document := json.loads(data), dict) and not document.get("error"):
            return document
    raise Refusal(error_message(data))
