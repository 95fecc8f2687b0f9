import pytest

from greenroom.gateway.answer import MAX_LOGPROBS, Answer
from greenroom.gateway.errors import ApiError
from greenroom.messages.requests import Delta, Scored, Scoring

ENTRY = Scored(5, b"a", -1.0)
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
