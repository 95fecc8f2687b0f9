"""What comes back for one client's requests."""

import asyncio
import math
from collections.abc import AsyncIterator

from greenroom.gateway.errors import ApiError
from greenroom.messages.requests import Delta, Encoded, Failed, Job, Spelling

# Of the prompts, and again of the output not yet read. They take memory, and time in which no other stream is served.
MAX_LOGPROBS = 1_000_000
MAX_UNREAD_TOKENS = 1 << 16  # Of a stream.

_MOST_AT_ONCE = 256  # A backlog is several times its size as events, and spelling it all would hold up other streams.


class Answer:
    """One client's requests are its choices. If one fails, all do."""

    def __init__(self, choices: int) -> None:
        self.choices = choices
        self.jobs: dict[int, Job] = {}
        self.spellings: dict[int, Spelling] = {}
        self.output_tokens = 0
        self.cached_tokens = [0] * choices
        self.unfinished = choices
        self.failure: Failed | None = None
        self._unaccepted = choices
        self._unread: list[tuple[int, Delta]] = []
        self._most_unread = math.inf  # Only once it is the reader that they wait for.
        self._prompt_logprobs = self._unread_logprobs = 0
        self._changed = asyncio.Event()

    @property
    def outcome(self) -> str:
        """Were it to end now."""
        return self.failure.kind if self.failure else "cancelled" if self.unfinished else "finished"

    def take(self, choice: int, message: Encoded | Delta | Failed) -> None:
        """Nothing may follow a failure."""
        match self._within_limits(message):
            case Delta() as message:
                self._unread.append((choice, message))
                self.output_tokens += 1
                self.cached_tokens[choice] += message.cached_tokens
                self.unfinished -= message.finish_reason is not None
            case Encoded() as message:
                self._unaccepted -= 1
                self.unfinished -= message.job is None
                if message.job:
                    self.jobs[choice] = message.job
                if message.spelling:
                    self.spellings[choice] = message.spelling
            case Failed() as message:
                self.failure = message
        self._changed.set()

    async def accepted(self) -> None:
        """Raises ApiError for what the model can't run, so that no stream is opened for it."""
        while self._unaccepted:
            await self._change()
        self._most_unread = len(self._unread) + MAX_UNREAD_TOKENS

    async def deltas(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """What has come since the last read, each with its choice."""
        while self._unread or self.unfinished:
            if self._unread:
                due, self._unread = self._unread[:_MOST_AT_ONCE], self._unread[_MOST_AT_ONCE:]
                if self._unread_logprobs:
                    self._unread_logprobs -= sum(1 + len(delta.scoring.top) for _, delta in due if delta.scoring)
                yield due
                if len(due) == _MOST_AT_ONCE:
                    await asyncio.sleep(0)
            else:
                await self._change()

    async def whole(self) -> list[list[Delta]]:
        """Each choice's deltas, once all have ended."""
        self._most_unread = math.inf
        while self.unfinished:
            await self._change()
        deltas: list[list[Delta]] = [[] for _ in range(self.choices)]
        for choice, delta in self._unread:
            deltas[choice].append(delta)
        return deltas

    def _within_limits(self, message: Encoded | Delta | Failed) -> Encoded | Delta | Failed:
        """The message, or the failure that takes its place."""
        if isinstance(message, Delta) and len(self._unread) >= self._most_unread:
            return Failed(message.id, "timeout", f"The client has fallen {MAX_UNREAD_TOKENS} tokens behind in reading.")
        if isinstance(message, Delta) and message.scoring:
            self._unread_logprobs += 1 + len(message.scoring.top)
            if self._unread_logprobs > MAX_LOGPROBS:
                reason = f"More than {MAX_LOGPROBS} logprobs are waiting to be sent. Stream them, and keep reading."
                return Failed(message.id, "invalid", reason, "logprobs")
        elif isinstance(message, Encoded) and message.job and (top := message.job.prompt_logprobs) is not None:
            self._prompt_logprobs += (1 + top) * len(message.job.prompt_ids)
            if self._prompt_logprobs > MAX_LOGPROBS:
                reason = f"A request may ask for {MAX_LOGPROBS} logprobs of its prompts, over all its choices."
                return Failed(message.id, "invalid", reason, "prompt_logprobs")
        return message

    async def _change(self) -> None:
        if self.failure:
            raise ApiError.of(self.failure)
        self._changed.clear()
        await self._changed.wait()
