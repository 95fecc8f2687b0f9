"""A small streaming client that resumes when it is cut off, for `greenroom chaos` and the benchmarks."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp

_MOST_RESUMES = 20


class StreamError(Exception):
    """The server ended a stream with an error, or would not take it up again."""


@dataclass
class Transcript:
    """What a stream said, which must be the same every time, and how it arrived, which needn't."""

    text: str = ""
    logprobs: list[Any] = field(default_factory=list)
    finish_reason: str | None = None
    token_counts: tuple[int, int] | None = None
    times_s: list[float] = field(default_factory=list, compare=False, repr=False)
    resumes: int = field(default=0, compare=False)

    @property
    def longest_pause_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.times_s)), default=0.0)

    def add(self, event: dict[str, Any]) -> str:
        if "error" in event:
            raise StreamError(event["error"]["message"])
        if usage := event.get("usage"):
            self.token_counts = (usage["prompt_tokens"], usage["completion_tokens"])
            return ""
        choice = event["choices"][0]
        text: str = choice["delta"]["content"] if "delta" in choice else choice["text"]
        self.text += text
        self.logprobs += [choice["logprobs"]] if choice["logprobs"] else []
        self.finish_reason = choice["finish_reason"]
        self.times_s.append(time.monotonic())
        return text


async def read_stream(
    http: aiohttp.ClientSession, body: dict[str, Any], on_text: Callable[[str], object] = lambda text: None
) -> Transcript:
    """`body` is a chat or a completion with one choice."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    transcript, headers = Transcript(), dict[str, str]()
    for transcript.resumes in range(_MOST_RESUMES):
        try:
            async with http.post(path, json=body, headers=headers) as reply:
                if reply.status != 200:
                    raise StreamError(f"HTTP {reply.status}: {await reply.text()}")
                while (event := await reply.content.readuntil(b"\n\n")).endswith(b"\n\n"):
                    fields = dict(line.split(": ", 1) for line in event.decode().split("\n") if line)
                    if fields["data"] == "[DONE]":
                        return transcript
                    on_text(transcript.add(json.loads(fields["data"])))
                    headers["Last-Event-ID"] = fields["id"]
        except aiohttp.ClientConnectorError as error:
            raise StreamError(f"the connection was refused: {error}") from error
        except aiohttp.ClientError:
            await asyncio.sleep(0.01)
    raise StreamError(f"cut off {_MOST_RESUMES} times")
