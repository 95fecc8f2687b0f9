"""An OpenAI-compatible server as `chat`, `batch` and `bench` reach it: someone else's, or one started for the job."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, Self

import aiohttp
import typer

from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.replies import cause
from greenroom.messages.config import KEY_VARIABLES, Options

_KEY_VARIABLES = (*KEY_VARIABLES, "OPENAI_API_KEY")
_CONNECT_TIMEOUT_S = 30.0
_LONGEST_EVENT_BYTES = 16 << 20

Url = Annotated[str | None, typer.Option(help="A running server's address, with or without /v1.")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Short for --url http://127.0.0.1:PORT.")]
ApiKey = Annotated[str | None, typer.Option(help=f"Default: the first that is set of {', '.join(_KEY_VARIABLES)}.")]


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
        return cls(address, key_from(api_key))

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


def key_from(given: str | None) -> str | None:
    """A server's variable may hold several."""
    found = (os.environ.get(name, "").replace(",", " ").split() for name in _KEY_VARIABLES)
    key = given.strip() if given else next((keys[0] for keys in found if keys), None)
    if key and not key.isprintable():
        raise CommandError("the API key has a control character in it")
    return key
