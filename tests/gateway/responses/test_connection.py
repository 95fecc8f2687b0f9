import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from greenroom.gateway.responses.connection import MAX_TURNS
from tests.calls import metric
from tests.gateway.scripted import CALL_CLOSING, CALL_OPENING, KEYS, saying
from tests.protocols import bystander, receive, receive_until, responses, text_of, turn

SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True, "max_output_tokens": 20}
LONG = {"input": "Hi", "ignore_eos": True, "max_output_tokens": 2000}
STORY = "The keeper of the lighthouse wrote down the weather, the ships and the tides every night. "


@pytest.fixture
def connection(tiny_server):
    with responses(tiny_server).connect() as connection:
        yield connection


def over_http(server, **fields):
    return responses(server).create(extra_body=SAMPLED | fields).model_dump()


def test_the_sdks_own_calls_get_the_answer_that_http_gives(tiny_server, connection):
    connection.response.create(model="tiny", input="Hi", temperature=0, max_output_tokens=9)
    pieces = []
    for event in connection:
        if event.type == "response.output_text.delta":
            pieces.append(event.delta)
        elif event.type == "response.incomplete":
            break
    expected = responses(tiny_server).create(input="Hi", temperature=0, max_output_tokens=9).output_text
    assert "".join(pieces) == event.response.output_text == expected


def test_turns_follow_each_other_on_one_connection_with_nothing_stored(tiny_server, connection):
    mine = theirs = {"id": None}
    for text in ("One", "Two", "Three"):
        mine = turn(connection, input=text, store=False, previous_response_id=mine["id"], **SAMPLED)
        theirs = over_http(tiny_server, input=text, previous_response_id=theirs["id"])
        assert text_of(mine) == text_of(theirs)
    with responses(tiny_server).connect() as other:
        assert (
            turn(other, input="Hi", previous_response_id=mine["id"])["error"]["code"] == "previous_response_not_found"
        )
    mine = turn(connection, input="Four", previous_response_id=mine["id"], **SAMPLED)  # Stored, with all before it.
    theirs = over_http(tiny_server, input="Four", previous_response_id=theirs["id"])
    assert (
        len({text_of(over_http(tiny_server, input="Five", previous_response_id=r["id"])) for r in (mine, theirs)}) == 1
    )


def test_every_kind_of_event_fits_the_sdks_types(scripted_server):
    script = saying("Hmm,", "</think>", "Forty", CALL_OPENING, CALL_CLOSING)
    with responses(scripted_server, api_key=KEYS[1]).connect() as connection:
        response = turn(connection, input="Hi", tools=[{"type": "function", "name": "add"}], top_logprobs=1, **script)
    assert [item["type"] for item in response["output"]] == ["reasoning", "message", "function_call"]


def test_a_websocket_needs_a_key(scripted_server):
    with pytest.raises(InvalidStatus, match="401"):
        responses(scripted_server, api_key="sk-wrong").connect().enter()


def test_a_warm_up_says_nothing_and_leaves_its_prompt_cached(connection):
    fields = {"instructions": "Warm. " + STORY * 2, "store": False}
    warming = turn(connection, generate=False, **fields)
    assert (warming["status"], warming["output"], warming["usage"]["output_tokens"]) == ("completed", [], 0)
    usage = turn(connection, input="Hi", previous_response_id=warming["id"], **fields, **SAMPLED)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > warming["usage"]["input_tokens"] - 32 > 0


def test_a_lane_runs_in_order_and_holds_up_no_other(connection):
    connection.send({"type": "response.input.open", "stream_id": "idle"})
    receive(connection)
    for tokens in (30, 1):
        connection.send({"type": "response.create", "stream_id": "busy", **LONG, "max_output_tokens": tokens})
    for tokens in (30, 1):
        events = receive_until(connection)
        assert {event["stream_id"] for event in events} == {"busy"}
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[-1]["response"]["usage"]["output_tokens"] == tokens


def test_a_cancelled_response_ends_properly_and_can_be_followed(tiny_server, connection):
    connection.send({"type": "response.create", **LONG})
    connection.send({"type": "response.cancel"})
    events = receive_until(connection)
    cancelled = events[-1]["response"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.incomplete")
    assert (cancelled["status"], cancelled["incomplete_details"]) == ("cancelled", None)
    connection.send({"type": "response.cancel"})  # Too late, and so harmless.
    assert turn(connection, input="Go on", previous_response_id=cancelled["id"], **SAMPLED)["status"] == "incomplete"


def test_a_cancel_in_mid_answer_keeps_what_was_said(real_server):
    with responses(real_server).connect() as connection:
        connection.send({"type": "response.create", "stream_id": "a", **LONG, "max_output_tokens": 8000})
        events = receive_until(connection, "response.output_text.delta")
        connection.send({"type": "response.cancel", "response_id": events[0]["response"]["id"]})
        events += receive_until(connection)
    response = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (response["status"], events[-2]["item"]["status"]) == ("cancelled", "incomplete")
    assert text_of(response) == "".join(event.get("delta", "") for event in events) != ""
    assert responses(real_server).retrieve(response["id"]).output_text == text_of(response)


def test_a_client_that_has_stopped_reading_can_cancel_one_lane_and_lose_nothing_of_another(tiny_server):
    with responses(tiny_server).connect(websocket_connection_options={"max_queue": 1, "max_size": None}) as connection:
        for lane in "ab":  # Each event that holds the response repeats its tools, which fills the socket's buffers.
            tools = [{"type": "function", "name": "add", "description": " " * (6 << 20)}]
            fields = {"tools": tools, "tool_choice": "none", "store": False, **SAMPLED}
            connection.send({"type": "response.create", "stream_id": lane, "input": "Hi", **fields})
        first = receive(connection)
        connection.send({"type": "response.cancel", "stream_id": first["stream_id"]})
        events = [first, *receive_until(connection), *receive_until(connection)]
    for lane in "ab":
        numbers = [event["sequence_number"] for event in events if event["stream_id"] == lane]
        assert numbers == list(range(len(numbers)))
    *_, last = (event for event in events if event["stream_id"] != first["stream_id"])
    assert text_of(last["response"]) == text_of(over_http(tiny_server, input="Hi"))


def test_bad_events_leave_the_connection_usable_and_harm_no_one(tiny_server, connection):
    bad = [
        ("{", 400, "JSON"),
        ("[]", 400, "object"),
        ({"type": ["x"]}, 400, "type"),
        ({"type": "response.steer"}, 400, "response.steer"),
        ({"type": "response.create", "stream_id": 1}, 400, "stream_id"),
        ({"type": "response.create", "input": "Hi", "background": True}, 400, "background"),
        ({"type": "response.create", "input": "Hi", "model": "gpt"}, 404, "gpt"),
        ({"type": "response.create", "input": "#" * 3000}, 400, "context length"),
        ({"type": "response.input.open", "input": "#" * 3000}, 400, "context length"),
        ({"type": "response.input.append", "text": "Hi"}, 400, "no open input"),
        ({"type": "response.input.commit"}, 400, "no open input"),
    ]
    with bystander(tiny_server):
        for event, status, word in bad:
            connection.send_raw(event if isinstance(event, str) else json.dumps(event))
            error = receive(connection)
            assert (error["type"], error["status"]) == ("error", status)
            assert word in error["error"]["message"]
    connection.send_raw(json.dumps({"type": "response.create", "input": "cut \ud83c here", **SAMPLED}))
    assert text_of(receive_until(connection)[-1]["response"]) == text_of(
        over_http(tiny_server, input="cut \ufffd here")
    )


def test_a_message_over_the_limit_closes_the_connection(connection):
    with pytest.raises(ConnectionClosed):
        connection.send_raw(" " * (65 << 20))
        receive(connection)


def test_a_connection_holds_only_so_many_turns(connection):
    for lane in range(MAX_TURNS + 1):
        connection.send({"type": "response.input.open", "stream_id": str(lane)})
    error = receive_until(connection)[-1]
    assert (error["status"], error["stream_id"]) == (429, str(MAX_TURNS))


def test_input_sent_in_pieces_is_computed_as_it_comes_and_gets_the_same_answer(tiny_server, connection):
    fields = {"instructions": "Listen.", "top_logprobs": 1}
    connection.send({"type": "response.input.open", "cache_salt": "pieces", **fields, **SAMPLED})
    before = receive(connection)
    text = STORY * 4
    for count, start in enumerate(range(0, len(text), 61), 1):  # Most cuts fall inside a word.
        connection.send({"type": "response.input.append", "text": text[start : start + 61]})
        receipt = connection.recv().to_dict(warnings=False)
        assert (receipt["type"], receipt["pieces"]) == ("response.input.received", count)
        assert receipt["input_tokens"] > before["input_tokens"] > receipt["cached_tokens"] > before["input_tokens"] - 32
        before = receipt
    connection.send({"type": "response.input.commit"})
    response, at_once = receive_until(connection)[-1]["response"], over_http(tiny_server, input=text, **fields)
    assert response["output"][0]["content"] == at_once["output"][0]["content"]
    assert response["usage"]["input_tokens"] == at_once["usage"]["input_tokens"]
    assert response["usage"]["input_tokens_details"]["cached_tokens"] >= response["usage"]["input_tokens"] - 16


def test_pieces_of_text_and_items_that_come_in_a_rush_are_all_in_the_prompt(tiny_server, connection):
    said = {"role": "assistant", "content": "Yes?"}
    connection.send({"type": "response.input.open", "input": "Wa", **SAMPLED})
    for piece in [{"text": "it"}, {"input": [said]}, *({"text": letter} for letter in STORY)]:
        connection.send({"type": "response.input.append", **piece})
    connection.send({"type": "response.input.commit"})
    items = [{"role": "user", "content": "Wait"}, said, {"role": "user", "content": STORY}]
    assert text_of(receive_until(connection)[-1]["response"]) == text_of(over_http(tiny_server, input=items))


@pytest.mark.parametrize(
    ("event", "ending"),
    [
        ({"type": "response.cancel"}, "response.input.discarded"),
        ({"type": "response.input.append"}, "error"),
        ({"type": "response.input.append", "text": "#" * 3000}, "error"),
    ],
)
def test_a_cancel_or_a_bad_piece_ends_the_open_input(connection, event, ending):
    connection.send({"type": "response.input.open"})
    receive(connection)
    connection.send(event)
    assert receive(connection)["type"] == ending
    connection.send({"type": "response.input.commit"})
    assert receive(connection)["error"]["code"] == "input_not_open"
    assert text_of(turn(connection, input="Hi", **SAMPLED))


def test_the_pieces_of_an_input_are_bounded_in_all(connection):
    connection.send({"type": "response.input.open"})
    for _ in range(8):
        connection.send({"type": "response.input.append", "text": "a", "unknown": " " * (9 << 20)})
    assert receive_until(connection)[-1]["status"] == 413


def test_a_hang_up_cancels_the_work(tiny_server):
    generated = metric(tiny_server, "vllm:generation_tokens_total")
    with responses(tiny_server).connect(websocket_connection_options={"max_queue": None}) as connection:
        for lane in range(MAX_TURNS):
            connection.send({"type": "response.create", "stream_id": str(lane % 16), **LONG})
        receive_until(connection, "response.output_text.delta")
    tiny_server.wait_until_idle()
    assert metric(tiny_server, "vllm:generation_tokens_total") - generated < 16 * LONG["max_output_tokens"]
