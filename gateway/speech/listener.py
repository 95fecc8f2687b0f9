"""Takes a whole recording through the model, a window at a time. Each window is a request of its own to the actors."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count

from aiohttp import web
from msgspec.structs import replace

from greenroom.gateway.answer import Answer
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.speech.form import Form
from greenroom.gateway.speech.window import Heard, Window
from greenroom.messages.requests import Delta
from greenroom.messages.speech import Recording, Speech

# A window may move on by as little as one timestamp. Beyond so many for each window's length of audio, none rewinds.
_MOST_PASSES = 4
_PASSING_REFUSALS = ("rate_limit_exceeded", "overloaded")
_MOST_WAITS = 120


class Listener:
    recording: Recording  # Known from the first thing that is heard.

    def __init__(self, desk: Desk, http: web.Request, ticket: Ticket, form: Form) -> None:
        self._desk = desk
        self._http = http
        self._ticket = ticket
        self._form = form
        self._asked = 0
        self._begun_s = time.monotonic()

    async def listen(self, speech: Speech) -> AsyncGenerator[list[Heard]]:
        """All that has come since the last read."""
        if len(speech.languages) != 1 and (guess := await self._one_token(replace(speech, question="language"))):
            speech = replace(speech, languages=(guess.text,))
        for windows in count(1):
            no_speech_prob = await self._no_speech_prob(speech) if self._form.response_format == "verbose_json" else 0.0
            async with self._ask(speech) as answer:
                job = answer.jobs[0]
                assert job.recording
                self.recording = job.recording
                may_rewind = windows < _MOST_PASSES * (1 + speech.frame / self.recording.window_frames)
                window = Window(job, speech.frame, no_speech_prob, may_rewind=may_rewind)
                async for arrived in answer.deltas():
                    yield [heard for _, delta in arrived for heard in window.take(delta)]
            if window.next_frame >= self.recording.frames:
                return
            speech = replace(speech, frame=window.next_frame)

    async def _no_speech_prob(self, speech: Speech) -> float:
        delta = await self._one_token(replace(speech, question="silence"))
        assert delta and delta.scoring
        return math.exp(delta.scoring.chosen.logprob)

    async def _one_token(self, speech: Speech) -> Delta | None:
        """This is cheap, since it leaves the window's keys and values in the prefix cache for the next question."""
        async with self._ask(speech) as answer:
            [deltas] = await answer.whole()
        return deltas[0] if deltas else None

    @asynccontextmanager
    async def _ask(self, speech: Speech) -> AsyncIterator[Answer]:
        """A recording that was let in waits out a full queue or its key's limit, rather than lose what it has done."""
        self._asked += 1
        order = self._http, self._ticket, f"speech-{self._ticket.nonce}-{self._asked}", [speech], self._form.settings()
        async with AsyncExitStack() as stack:
            for waits in count():
                try:
                    spent_s = time.monotonic() - self._begun_s
                    asking = self._desk.answer(*order, timeout_s=self._form.timeout, counted=False, spent_s=spent_s)
                    answer = await stack.enter_async_context(asking)
                    break
                except ApiError as error:
                    if error.code not in _PASSING_REFUSALS or waits == _MOST_WAITS:
                        raise
                    await asyncio.sleep(error.retry_after_s)
            yield answer
