"""One timed request, in a form that the server understands."""

import random
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.remote import Remote
from greenroom.gateway.cli.replies import Refusal, cause, read_events

_TOKEN_IDS = range(1000, 20000)  # Clear of the special tokens in most vocabularies.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story "
    "fact month lot right study book eye job word business side kind head house service friend father power hour game "
    "line end member law car city name team minute idea body back face level office door health person art war party"
).split()


@dataclass
class Timing:
    sent_s: float
    arrivals_s: list[float] = field(default_factory=list)  # Of each chunk that has text.
    text: str = ""
    prompt_tokens: int | None = None  # As the server counts them, if it says.
    output_tokens: int = 0
    short: bool = False
    error: str | None = None


class Client:
    def __init__(self, remote: Remote, http: aiohttp.ClientSession, model: str, rng: random.Random) -> None:
        self.rng = rng
        self.token_ids = True
        self.ignore_eos = True
        self._remote = remote
        self._http = http
        self._model = model

    async def negotiate(self, *, chat_only: bool) -> None:
        """Neither field is OpenAI's for every model. Give up token ids, then `ignore_eos`, until a request works."""
        for self.token_ids, self.ignore_eos in ((True, True), (False, True), (True, False), (False, False)):
            if chat_only:
                timing = await self.chat([{"role": "user", "content": self.words(4)}], 2)
            else:
                timing = await self.complete([_TOKEN_IDS[-1]] if self.token_ids else self.prompt(4), 2)
            if timing.error is None:
                return
        raise CommandError(f"the server fails even a short request: {timing.error}")

    def prompt(self, tokens: int) -> Any:
        """Fresh each time, so that no cache helps. Two can be joined with +."""
        return self.rng.choices(_TOKEN_IDS, k=tokens) if self.token_ids else self.words(tokens)

    def words(self, count: int) -> str:
        """Each is one token in the usual vocabularies."""
        return "".join(f" {word}" for word in self.rng.choices(_WORDS, k=count))

    async def complete(self, prompt: object, new_tokens: int) -> Timing:
        return await self._time("/v1/completions", {"prompt": prompt}, new_tokens)

    async def chat(self, messages: list[dict[str, str]], new_tokens: int) -> Timing:
        return await self._time("/v1/chat/completions", {"messages": messages}, new_tokens)

    async def _time(self, path: str, fields: dict[str, Any], new_tokens: int) -> Timing:
        body = {"model": self._model, **fields, "max_tokens": new_tokens, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if self.ignore_eos else {})
        timing = Timing(time.perf_counter())
        try:
            async with self._http.post(self._remote.url + path, json=body) as reply:
                await _read(reply, timing)
            timing.short = timing.output_tokens < new_tokens
        except (Refusal, aiohttp.ClientError) as error:
            timing.error = cause(error)
        except (AttributeError, TypeError, ValueError):
            timing.error = "the stream is not in OpenAI's format"
        return timing


async def _read(reply: aiohttp.ClientResponse, timing: Timing) -> None:
    finished, usage = False, dict[str, Any]()
    async for _, event in read_events(reply):
        now_s = time.perf_counter()
        if event is None:
            break
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            finished = finished or bool(choice.get("finish_reason"))
            if text or delta.get("reasoning") or delta.get("reasoning_content") or (finished and not timing.arrivals_s):
                timing.arrivals_s.append(now_s)
                timing.text += text
    if not finished:
        raise Refusal("the stream ended with no finish_reason")
    timing.prompt_tokens = int(usage["prompt_tokens"]) if "prompt_tokens" in usage else None
    timing.output_tokens = int(usage.get("completion_tokens", len(timing.arrivals_s)))
