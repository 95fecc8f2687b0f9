"""What is sent, and when."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from itertools import accumulate
from typing import NamedTuple

from greenroom.gateway.bench.client import Client, Timing
from greenroom.gateway.bench.report import Result, summarize


class Shape(NamedTuple):
    requests: int
    concurrency: int
    shared_tokens: int
    own_tokens: int
    new_tokens: int

    def scaled(self, scale: float) -> "Shape":
        """No size falls below 2, so that what overlaps still does, and an answer still has a gap to time."""
        return Shape(*(size if size < 2 else max(2, round(size * scale)) for size in self))


SHAPES = {
    "single": Shape(requests=2, concurrency=1, shared_tokens=0, own_tokens=32, new_tokens=128),
    "batch": Shape(requests=32, concurrency=32, shared_tokens=0, own_tokens=128, new_tokens=128),
    "prefill": Shape(requests=2, concurrency=1, shared_tokens=0, own_tokens=2048, new_tokens=1),
    "agents": Shape(requests=32, concurrency=16, shared_tokens=1024, own_tokens=32, new_tokens=64),
    "poisson": Shape(requests=32, concurrency=32, shared_tokens=0, own_tokens=128, new_tokens=32),
    "chat": Shape(requests=32, concurrency=8, shared_tokens=256, own_tokens=32, new_tokens=64),
}
_WARM_UP = Shape(requests=4, concurrency=4, shared_tokens=0, own_tokens=32, new_tokens=8)
_SHARES_OF_CAPACITY = (0.3, 0.6, 0.9, 1.2)
_SECONDS_AT_A_RATE = 10.0
_MOST_ARRIVALS = 512


class Bench:
    def __init__(self, client: Client, scale: float, rates_per_s: Sequence[float]) -> None:
        self._client = client
        self._scale = scale
        self._rates_per_s = rates_per_s

    async def run(self, names: Sequence[str]) -> AsyncIterator[Result]:
        if set(names) != {"chat"}:
            await self._closed_loop(_WARM_UP.scaled(min(1.0, self._scale)))
        for name in names:
            shape = SHAPES[name].scaled(self._scale)
            if name == "poisson":
                async for result in self._sweep(shape):
                    yield result
            else:
                yield await _measure(name, shape, self._chats(shape) if name == "chat" else self._closed_loop(shape))

    async def _closed_loop(self, shape: Shape) -> list[Timing]:
        shared, slots = self._client.prompt(shape.shared_tokens), asyncio.Semaphore(shape.concurrency)

        async def send(prompt: object) -> Timing:
            async with slots:
                return await self._client.complete(prompt, shape.new_tokens)

        return await asyncio.gather(
            *[send(shared + self._client.prompt(shape.own_tokens)) for _ in range(shape.requests)]
        )

    async def _sweep(self, shape: Shape) -> AsyncIterator[Result]:
        """Unless the rates are given, they are shares of what the server manages with all requests at once."""
        rates_per_s = self._rates_per_s
        if not rates_per_s:
            yield (burst := await _measure("poisson", shape, self._closed_loop(shape)))
            rates_per_s = [float(f"{share * burst.requests_per_s:.2g}") for share in _SHARES_OF_CAPACITY]
        for rate_per_s in filter(None, rates_per_s):
            count = max(shape.requests, min(round(rate_per_s * _SECONDS_AT_A_RATE * self._scale), _MOST_ARRIVALS))
            arrivals = self._open_loop(shape._replace(requests=count), rate_per_s)
            yield await _measure("poisson", shape, arrivals, rate_per_s)

    async def _open_loop(self, shape: Shape, rate_per_s: float) -> list[Timing]:
        """No arrival waits for an answer, or a slow server would be spared its queue."""

        async def send(delay_s: float, prompt: object) -> Timing:
            await asyncio.sleep(delay_s)
            return await self._client.complete(prompt, shape.new_tokens)

        delays_s = accumulate(
            (self._client.rng.expovariate(rate_per_s) for _ in range(shape.requests - 1)), initial=0.0
        )
        return await asyncio.gather(*[send(delay_s, self._client.prompt(shape.own_tokens)) for delay_s in delays_s])

    async def _chats(self, shape: Shape) -> list[Timing]:
        system = {"role": "system", "content": self._client.words(shape.shared_tokens)}
        turns = SHAPES["chat"].requests // SHAPES["chat"].concurrency

        async def converse(questions: list[str]) -> list[Timing]:
            messages, timings = [system], []
            for question in questions:
                asked = [*messages, {"role": "user", "content": question}]
                timings.append(timing := await self._client.chat(asked, shape.new_tokens))
                if timing.error is None:
                    messages = [*asked, {"role": "assistant", "content": timing.text}]
            return timings

        scripts = [[self._client.words(shape.own_tokens) for _ in range(turns)] for _ in range(shape.concurrency)]
        return [timing for timings in await asyncio.gather(*map(converse, scripts)) for timing in timings]


async def _measure(name: str, shape: Shape, work: Awaitable[list[Timing]], rate_per_s: float | None = None) -> Result:
    started_s = time.perf_counter()
    timings = await work
    prefill_tokens = shape.own_tokens if shape.new_tokens == 1 else None
    return summarize(name, timings, time.perf_counter() - started_s, rate_per_s, prefill_tokens)
