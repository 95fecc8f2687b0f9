import asyncio
import time

import pytest

from greenroom.gateway.admission import Admission
from greenroom.gateway.answer import MAX_LOGPROBS, MAX_UNREAD_TOKENS, Answer
from greenroom.gateway.errors import ApiError
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.metrics import Meter
from greenroom.gateway.replicas.policies import POLICIES
from greenroom.gateway.replicas.router import Router
from greenroom.messages.config import Options
from greenroom.messages.prompts import Settings, Text
from greenroom.messages.requests import Cancel, Delta, Encoded, Job, Request, Scored, Scoring, Stopping
from greenroom.messages.sampling import Sampling
from tests.toys import toy_plan

ENTRY = Scored(5, b"a", -1.0)
ACCEPTED = Encoded("r", Job((5,), Sampling(), Stopping(1 << 20)))
TOKEN = Delta("r", 1, 1, 5, 0, "a")
HALF_THE_LIMIT = Delta("r", 1, 0, 5, 0, "a", scoring=Scoring(ENTRY, 1, (ENTRY,) * (MAX_LOGPROBS // 2 - 1)))


async def test_a_stream_has_any_number_of_logprobs_until_its_reader_falls_behind():
    answer = Answer(1)
    reader = answer.deltas()
    for _ in range(3):
        answer.take(0, HALF_THE_LIMIT)
        assert len(await anext(reader)) == 1
    for _ in range(3):
        answer.take(0, HALF_THE_LIMIT)
    assert len(await anext(reader)) == 2
    with pytest.raises(ApiError, match="logprobs are waiting"):
        await anext(reader)


async def test_a_whole_reply_holds_only_so_many_logprobs():
    answer = Answer(3)
    for choice in range(3):
        answer.take(choice, HALF_THE_LIMIT)
    with pytest.raises(ApiError, match="Stream them"):
        await answer.whole()


async def test_a_stream_whose_reader_is_far_behind_stops_at_once_and_ends_after_what_it_has(monkeypatch):
    submitted = []
    monkeypatch.setattr(Router, "submit", lambda _, *messages: submitted.extend(messages))
    exchange = Exchange(toy_plan(), POLICIES["round_robin"](), Admission(Options(), 0), Meter(), "")
    with exchange.ask([Request("r", Text("Hi"), Settings())], time.monotonic(), None, 0) as answer:
        exchange.deliver(ACCEPTED)
        await answer.accepted()
        for _ in range(MAX_UNREAD_TOKENS + 9):
            exchange.deliver(TOKEN)
        await asyncio.sleep(0)
        assert submitted[1:] == [Cancel("r")]
        sizes = []
        with pytest.raises(ApiError, match="tokens behind"):
            async for arrived in answer.deltas():
                sizes.append(len(arrived))
    assert (sum(sizes), max(sizes)) == (MAX_UNREAD_TOKENS, 256)


async def test_a_whole_reply_may_have_more_tokens_than_a_reader_may_be_behind():
    answer = Answer(1)
    answer.take(0, ACCEPTED)
    await answer.accepted()
    whole = asyncio.create_task(answer.whole())
    await asyncio.sleep(0)
    for delta in [TOKEN] * MAX_UNREAD_TOKENS + [Delta("r", 1, 1, 5, 0, "a", finish_reason="length")]:
        answer.take(0, delta)
    assert len((await whole)[0]) == MAX_UNREAD_TOKENS + 1
