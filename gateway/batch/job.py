"""Sending a file's requests: many at a time, again if the server is busy, and with the rows written in order."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from http import HTTPStatus

import aiohttp
import msgspec

from greenroom.gateway.batch.results import Problem, Response, Results
from greenroom.gateway.batch.source import Line
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.remote import Remote
from greenroom.gateway.cli.replies import cause, error_message
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import parse_unbounded_json

Outcome = tuple[Response | None, Problem | None]

_BUSY = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
)
_BUSY_PATIENCE_S = 600.0
_MOST_BROKEN_CONNECTIONS = 10
_LONGEST_WAIT_S = 60.0
_LOOKAHEAD = 8  # For each request in flight, so many answers may wait in memory behind a slow one.


class Job:
    def __init__(
        self,
        remote: Remote,
        model: str | None,
        adapters: Sequence[str],
        concurrency: int,
        on_answer: Callable[[], object],
    ) -> None:
        self._remote = remote
        self._model = model
        self._adapters = adapters  # A line that names one of these keeps it.
        self._on_answer = on_answer
        self._slots = asyncio.Semaphore(concurrency)
        self._most_unwritten = concurrency * _LOOKAHEAD
        self._answered_s = time.monotonic()

    async def run(self, lines: Iterable[Line], results: Results) -> None:
        """Raises CommandError for a fault that is no line's own. Those lines get no row, so a later run sends them."""
        unwritten: deque[tuple[Line, asyncio.Task[Outcome]]] = deque()
        room, queued = asyncio.Semaphore(self._most_unwritten), asyncio.Semaphore(0)

        async def write_in_order() -> None:
            while await queued.acquire() and unwritten:
                line, task = unwritten.popleft()
                results.add(line, *await task)
                room.release()

        try:
            async with self._remote.session() as http, asyncio.TaskGroup() as tasks:
                tasks.create_task(write_in_order())
                for line in lines:
                    await room.acquire()
                    await self._slots.acquire()
                    unwritten.append((line._replace(body={}), tasks.create_task(self._answer(http, line))))
                    queued.release()
                queued.release()
        except* CommandError as errors:
            raise errors.exceptions[0] from None

    async def _answer(self, http: aiohttp.ClientSession, line: Line) -> Outcome:
        outcome = rejection(line) if line.problem else _outcome(line, *await self._send(http, line))
        self._slots.release()
        self._on_answer()
        return outcome

    async def _send(self, http: aiohttp.ClientSession, line: Line) -> tuple[int, bytes]:
        body = {name: value for name, value in line.body.items() if name not in ("stream", "stream_options")}
        overruled = self._model and body.get("model") not in self._adapters
        data = msgspec.json.encode(body | ({"model": self._model} if overruled else {}))
        url, headers = self._remote.url + line.url, {"Content-Type": "application/json"}
        broken, backoff_s, busy_since_s = 0, 0.1, None
        while True:
            wait_s = backoff_s
            try:
                async with http.post(url, data=data, headers=headers) as reply:
                    self._remote.check_key(reply)
                    answer = await reply.read()
            except aiohttp.ClientError as error:
                if (broken := broken + 1) == _MOST_BROKEN_CONNECTIONS:
                    raise _given_up(line, cause(error)) from error
            else:
                if reply.status not in _BUSY:
                    self._answered_s = time.monotonic()
                    return reply.status, answer
                busy_since_s = busy_since_s or time.monotonic()
                if time.monotonic() - max(busy_since_s, self._answered_s) > _BUSY_PATIENCE_S:
                    raise _given_up(line, f"HTTP {reply.status}: {error_message(answer)}")
                with suppress(ValueError):
                    wait_s = max(wait_s, min(int(reply.headers.get("Retry-After", "")), _LONGEST_WAIT_S))
            await asyncio.sleep(wait_s * random.uniform(1, 1.25))
            backoff_s = min(backoff_s * 2, 5.0)


def rejection(line: Line) -> Outcome:
    return None, Problem("invalid_line", f"Line {line.number}: {line.problem}", line.number)


def _outcome(line: Line, status: int, answer: bytes) -> Outcome:
    try:
        body = parse_unbounded_json(answer)  # Many embeddings are larger than any request.
    except ApiError:
        reason = f"Line {line.number}: the reply, HTTP {status}, is not a JSON object: {error_message(answer)}"
        return None, Problem("invalid_reply", reason, line.number)
    response = Response(status, str(body.get("id") or f"req_{line.digest}"), body)
    if status == HTTPStatus.OK:
        return response, None
    return response, Problem(f"http_{status}", f"Line {line.number}: {error_message(answer)}", line.number)


def _given_up(line: Line, reason: str) -> CommandError:
    return CommandError(f"the server doesn't answer line {line.number}: {reason}. The same command resumes")
