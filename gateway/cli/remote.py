"""An OpenAI-compatible server as `chat`, `batch` and `bench` reach it: someone else's, or one started for the job."""

import inspect
import json
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import aiohttp
import typer

from greenroom.actors.runtime.supervisor.company import IMPLEMENTATIONS
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import signature, to_options
from greenroom.gateway.cli.printable import printable
from greenroom.gateway.engine.options import PRIVATE_OPTIONS
from greenroom.gateway.engine.private import PrivateServer
from greenroom.messages.cast import Actor
from greenroom.messages.config import KEY_VARIABLES, Options

Command = TypeVar("Command", bound=Callable[..., None])

_KEY_VARIABLES = (*KEY_VARIABLES, "OPENAI_API_KEY")
_CONNECT_TIMEOUT_S = 30.0
_LONGEST_EVENT_BYTES = 16 << 20

Url = Annotated[str | None, typer.Option(help="A running server's address, with or without /v1.")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Short for --url http://127.0.0.1:PORT.")]
ApiKey = Annotated[str | None, typer.Option(help=f"Default: the first that is set of {', '.join(_KEY_VARIABLES)}.")]


class Refusal(Exception):
    """The server answered with an error. The message is fit for a terminal."""


class Event(NamedTuple):
    id: str | None
    data: dict[str, Any] | None  # None ends the stream.


@dataclass(frozen=True)
class Remote:
    url: str  # Ends before /v1.
    api_key: str | None = field(repr=False)
    socket_path: str | None = None

    @classmethod
    def running(cls, url: str | None, port: int | None, api_key: str | None) -> Self:
        if url is not None and port is not None:
            raise CommandError("give --url or --port, not both")
        url = f"127.0.0.1:{port or Options().port}" if url is None else url
        address = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", address):
            raise CommandError("--url must look like http://HOST:PORT, with no password or query")
        return cls(address, _key(api_key))

    def session(self, read_timeout_s: float | None = None) -> aiohttp.ClientSession:
        """Each request has a connection of its own, so that none is sent on one that the server has just closed."""
        connector = (
            aiohttp.UnixConnector(self.socket_path, limit=0, force_close=True)
            if self.socket_path
            else aiohttp.TCPConnector(limit=0, force_close=True)
        )
        return aiohttp.ClientSession(
            connector=connector,
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=read_timeout_s),
            read_bufsize=_LONGEST_EVENT_BYTES,
        )

    async def models(self) -> list[str]:
        """Those that generate text come first. Some servers list none.

        Raises CommandError if the server can't be reached or won't take the key.
        """
        try:
            async with self.session(_CONNECT_TIMEOUT_S) as http, http.get(f"{self.url}/v1/models") as reply:
                self.check_key(reply)
                with suppress(ValueError, LookupError, TypeError, AttributeError):
                    cards = json.loads(await reply.read())["data"]
                    cards.sort(key=lambda card: card.get("task") not in ("generate", None))
                    return [str(card["id"]) for card in cards]
        except (aiohttp.ClientError, OSError) as error:
            raise CommandError(f"can't reach a server at {self.url}: {cause(error)}") from error
        return []

    async def choose_model(self, name: str | None) -> str:
        listed = await self.models()
        if name or listed:
            return name or listed[0]
        raise CommandError(f"{self.url}/v1/models lists no model: check the address, or name one with --model")

    def check_key(self, reply: aiohttp.ClientResponse) -> None:
        if reply.status == HTTPStatus.UNAUTHORIZED:
            raise CommandError(f"{self.url} {'refused the' if self.api_key else 'needs an'} API key: see --api-key")


@contextmanager
def own_server(model: str, flags: Mapping[str, Any]) -> Iterator[Remote]:
    options = to_options({**_defaults(), "log_level": "warning", **_changed(flags), "model": model})
    typer.echo(f"Starting {printable(model)}", err=True)
    with closing(PrivateServer(options, IMPLEMENTATIONS[Actor.GATEWAY])) as server:
        yield Remote("http://localhost", _key(None), server.socket_path)


def with_server_flags(command: Command) -> Command:
    """Adds the flags of `serve` that suit a server of the command's own. They arrive as its `**flags`."""
    own = [one for one in inspect.signature(command).parameters.values() if one.kind is not one.VAR_KEYWORD]
    served = [one for one in signature().parameters.values() if one.name in PRIVATE_OPTIONS]
    command.__signature__ = inspect.Signature([*own, *served])  # type: ignore[attr-defined]
    return command


def refuse_server_flags(flags: Mapping[str, Any]) -> None:
    for name in _changed(flags):
        raise CommandError(f"--{name.replace('_', '-')} is for a server that this command starts, not a running one")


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


def _key(given: str | None) -> str | None:
    """A server's variable may hold several."""
    found = (os.environ.get(name, "").replace(",", " ").split() for name in _KEY_VARIABLES)
    key = given.strip() if given else next((keys[0] for keys in found if keys), None)
    if key and not key.isprintable():
        raise CommandError("the API key has a control character in it")
    return key


def _defaults() -> dict[str, Any]:
    return {name: parameter.default for name, parameter in signature().parameters.items()}


def _changed(flags: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _defaults()
    return {
        name: value for name, value in flags.items() if value not in (None, []) and str(value) != str(defaults[name])
    }
