"""The walk from window to window, over a desk that always gives the same answer."""

from contextlib import asynccontextmanager

import pytest

from greenroom.gateway.answer import Answer
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.speech.form import Form
from greenroom.gateway.speech.listener import Listener
from greenroom.messages.media import Medium
from greenroom.messages.requests import Delta, Encoded
from tests.speech.test_timestamps import END, FIRST, JOB


class Desk:
    def __init__(self, tokens, refuses=()):
        self.frames, self.counted, self._tokens, self._refuses = [], 0, tokens, refuses

    @asynccontextmanager
    async def answer(self, http, ticket, reply_id, prompts, settings, *, timeout_s, counted, spent_s):
        self.frames.append(prompts[0].frame)
        self.counted += counted
        if len(self.frames) in self._refuses:
            raise ApiError("Later.", status=429, code="rate_limit_exceeded", retry_after_s=0)
        answer = Answer(1)
        answer.take(0, Encoded("", JOB))
        for token in self._tokens:
            answer.take(0, Delta("", 0, 0, token, 0, "a", finish_reason="stop" if token == END else None))
        yield answer

    async def listen(self):
        form = Form(task="transcribe", language="en")
        async for _ in Listener(self, None, Ticket.issue(b"", 0, ""), form).listen(form.speech(Medium("audio"))):
            pass


async def test_a_model_that_hardly_moves_on_gets_four_windows_for_each_windows_length():
    desk = Desk([FIRST, 5, FIRST + 1, FIRST + 1, 6, END])
    await desk.listen()
    assert desk.frames == sorted(set(desk.frames)) and desk.frames[:3] == [0, 2, 4] and desk.frames[-1] >= 440
    assert len(desk.frames) <= 4 * (1 + 500 / 60) + 1


async def test_a_window_counts_as_no_request_and_waits_out_only_so_many_refusals():
    desk = Desk([FIRST, 5, END], refuses=[2, 3])
    await desk.listen()
    assert (desk.frames, desk.counted) == ([0, 60, 60, *range(60, 500, 60)], 0)
    with pytest.raises(ApiError, match="Later"):
        await Desk([FIRST, 5, END], refuses=range(122)).listen()
