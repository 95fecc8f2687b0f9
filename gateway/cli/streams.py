"""A small streaming client that resumes when it is cut off, for `greenroom chaos` and the benchmarks."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp

from greenroom.gateway.cli.remote import key_from
from greenroom.gateway.cli.replies import Refusal, read_events

_MOST_RESUMES = 20
_STALL_S = 120.0


class StreamError(Exception):
    """The server ended a stream with an error, or would not take it up again."""


@dataclass
class Transcript:
    """What a stream said, which must be the same every time, and how it arrived, which needn't."""

    choices: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # Every event's part, whole.
    token_counts: tuple[int, int] | None = None
    id: str = field(default="", compare=False)
    cached_tokens: int = field(default=0, compare=False)
    times_s: list[float] = field(default_factory=list, compare=False, repr=False)
    resumes: int = field(default=0, compare=False)

    @property
    def longest_pause_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.times_s)), default=0.0)

    def add(self, event: dict[str, Any]) -> str:
        """Takes an event, or a whole reply, and returns its text."""
        if "error" in event:
            raise StreamError(event["error"]["message"])
        self.id = event["id"]
        if usage := event.get("usage"):
            self.token_counts = (usage["prompt_tokens"], usage["completion_tokens"])
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        for choice in event["choices"]:
            for call in (choice.get("delta") or choice.get("message") or {}).get("tool_calls", ()):
                call.pop("id", None)  # Like the response's own, it is no part of the answer.
            self.choices.setdefault(choice["index"], []).append(choice)
            self.times_s.append(time.monotonic())
        return "".join(
            choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in event["choices"]
        )


def open_session(url: str) -> aiohttp.ClientSession:
    """For a server of our own on this machine, whose certificate, if any, is for a name that `url` doesn't use."""
    key = key_from(None)
    return aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_read=_STALL_S),
        connector=aiohttp.TCPConnector(limit=0, ssl=False),
    )


def path_for(body: dict[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


async def read_stream(
    http: aiohttp.ClientSession, body: dict[str, Any], on_text: Callable[[str], object] = lambda text: None
) -> Transcript:
    """`body` is a chat or a completion."""
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    transcript, headers = Transcript(), dict[str, str]()
    for transcript.resumes in range(_MOST_RESUMES):
        try:
            async with http.post(path_for(body), json=body, headers=headers) as reply:
                async for event in read_events(reply):
                    if event.data is None:
                        return transcript
                    on_text(transcript.add(event.data))
                    headers["Last-Event-ID"] = event.id or ""
        except Refusal as refusal:
            raise StreamError(str(refusal)) from None
        except aiohttp.ClientConnectorError as error:
            raise StreamError(f"the connection was refused: {error}") from error
        except aiohttp.SocketTimeoutError as error:
            raise StreamError(f"nothing came for {_STALL_S:.0f} s") from error
        except aiohttp.ClientError:
            await asyncio.sleep(0.01)
    raise StreamError(f"cut off {_MOST_RESUMES} times")
