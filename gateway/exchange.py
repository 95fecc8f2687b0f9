"""Where a protocol hands in requests and awaits their answers."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus

import structlog

from greenroom.actors.runtime.core import Submit
from greenroom.gateway.errors import ApiError
from greenroom.messages.requests import Cancel, Delta, Encoded, Failed, Job, Request

log = structlog.get_logger()

MAX_OPEN_SEQUENCES = 4096


class Answer:
    """The answers to one client's requests, which are its choices. If one fails, all do."""

    def __init__(self, choices: int) -> None:
        self.jobs: dict[int, Job] = {}
        self.output_tokens = 0
        self.cached_tokens = [0] * choices
        self.unfinished = choices
        self.failure: Failed | None = None
        self._choices = choices
        self._unread: list[tuple[int, Delta]] = []  # No more than max_tokens for each choice, however slow the reader.
        self._changed = asyncio.Event()

    def take(self, choice: int, message: Encoded | Delta | Failed) -> None:
        match message:
            case Delta():
                self._unread.append((choice, message))
                self.output_tokens += 1
                self.cached_tokens[choice] += message.cached_tokens
                self.unfinished -= message.finish_reason is not None
            case Encoded():
                self.jobs[choice] = message.job
            case Failed():
                self.failure = self.failure or message
        self._changed.set()

    async def accepted(self) -> None:
        """Raises ApiError for what the model can't run, so that no stream is opened for it."""
        while len(self.jobs) < self._choices:
            await self._change()

    async def deltas(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """All that has come since the last read, each with its choice."""
        while self._unread or self.unfinished:
            if self._unread:
                unread, self._unread = self._unread, []
                yield unread
            else:
                await self._change()

    async def _change(self) -> None:
        if self.failure:
            raise ApiError.of(self.failure)
        self._changed.clear()
        await self._changed.wait()


class Exchange:
    def __init__(self, submit: Submit) -> None:
        self._submit = submit
        self._open: dict[str, tuple[Answer, int]] = {}
        self._refusal: str | None = None

    @contextmanager
    def ask(self, requests: Sequence[Request]) -> Iterator[Answer]:
        """Leaving the block cancels whatever is unfinished, as when the client hangs up."""
        if self._refusal or len(self._open) + len(requests) > MAX_OPEN_SEQUENCES:
            reason = self._refusal or f"The server is overloaded: it holds at most {MAX_OPEN_SEQUENCES} sequences."
            raise ApiError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE)
        answer, started_s = Answer(len(requests)), time.monotonic()
        self._open.update({request.id: (answer, choice) for choice, request in enumerate(requests)})
        self._submit(*requests)
        try:
            yield answer
        finally:
            for request in requests:
                del self._open[request.id]
            if answer.unfinished:
                self._submit(*(Cancel(request.id) for request in requests))
            log.info(
                answer.failure.kind if answer.failure else "cancelled" if answer.unfinished else "finished",
                request_id=requests[0].id,
                prompt_tokens=len(answer.jobs[0].prompt_ids) if 0 in answer.jobs else None,
                output_tokens=answer.output_tokens,
                seconds=round(time.monotonic() - started_s, 3),
            )

    def deliver(self, message: Encoded | Delta | Failed) -> None:
        if found := self._open.get(message.id):
            found[0].take(found[1], message)

    def refuse_new(self, reason: str) -> None:
        self._refusal = reason

    def cut_short(self, reason: str) -> None:
        for request_id in self._open:
            self.deliver(Failed(request_id, "unavailable", reason))
