"""What comes back for one client's requests."""

import asyncio
from collections.abc import AsyncIterator

from greenroom.gateway.errors import ApiError
from greenroom.messages.requests import Delta, Encoded, Failed, Job, Spelling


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
                self._unaccepted -= 1
                self.unfinished -= message.job is None
                if message.job:
                    self.jobs[choice] = message.job
                if message.spelling:
                    self.spellings[choice] = message.spelling
            case Failed():
                self.failure = self.failure or message
        self._changed.set()

    async def accepted(self) -> None:
        """Raises ApiError for what the model can't run, so that no stream is opened for it."""
        while self._unaccepted:
            await self._change()

    async def deltas(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """All that has come since the last read, each with its choice."""
        while self._unread or self.unfinished:
            if self._unread:
                unread, self._unread = self._unread, []
                yield unread
            else:
                await self._change()

    async def whole(self) -> list[list[Delta]]:
        """Each choice's deltas, once all have ended."""
        deltas: list[list[Delta]] = [[] for _ in range(self.choices)]
        async for arrived in self.deltas():
            for choice, delta in arrived:
                deltas[choice].append(delta)
        return deltas

    async def _change(self) -> None:
        if self.failure:
            raise ApiError.of(self.failure)
        self._changed.clear()
        await self._changed.wait()
