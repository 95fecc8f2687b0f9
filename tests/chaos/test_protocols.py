"""Kills, swaps and shutdowns, as the clients of `/v1/responses`, its WebSocket and `/v1/messages` see them."""

import json
import signal
from contextlib import contextmanager
from functools import partial

import anthropic
import openai
import pytest
from websockets.exceptions import ConnectionClosed

from tests.calls import begin, call
from tests.chaos.workload import ENDLESS
from tests.protocols import claude, receive, receive_until, responses, text_of, turn
from tests.servers import FIVE, PATIENCE_S, serve, wait_until

HI = [{"role": "user", "content": "Hi"}]
SEEDED = {"seed": 1, "ignore_eos": True}
LONG = 500
UNSEEDED = {
    "/v1/responses": {"input": "Hi", "max_output_tokens": 8, "ignore_eos": True, "stream": True, "top_logprobs": 1},
    "/v1/messages": {"messages": HI, "max_tokens": 8, "ignore_eos": True, "stream": True},
}


def over_responses(server):
    for event in responses(server).create(input="Hi", max_output_tokens=LONG, stream=True, extra_body=SEEDED):
        yield event.type, getattr(event, "delta", None)


def over_websocket(server):
    with responses(server).connect() as connection:
        connection.send({"type": "response.create", "input": "Hi", "max_output_tokens": LONG, **SEEDED})
        while (event := receive(connection))["type"] != "response.incomplete":
            assert event["type"] not in ("error", "response.failed"), event
            yield event["type"], event.get("delta")


def over_messages(server):
    for event in claude(server).messages.create(model="", messages=HI, max_tokens=LONG, stream=True, extra_body=SEEDED):
        yield event.type, getattr(event, "delta", None)


@pytest.mark.thorough(but=["over_websocket", "over_messages"])
@pytest.mark.parametrize("protocol", [over_responses, over_websocket, over_messages])
def test_killing_any_actor_in_mid_answer_changes_nothing(server, protocol):
    calm = list(protocol(server))

    def kill_in_mid_answer(actor):
        """False if the answer may have ended first."""
        stream = protocol(server)
        begun = [next(stream) for _ in range(6)]
        server.kill(actor)
        was_open = server.rows()["gateway"].queue_depth
        assert begun + list(stream) == calm
        return was_open

    for actor in FIVE:
        wait_until(partial(kill_in_mid_answer, actor), f"an answer that outlasts the {actor}")


def events(server, path, last_event_id=None):
    """Each one's id, name and data, less the count of cached tokens."""
    reply = call(server, path, UNSEEDED[path], {"Last-Event-ID": last_event_id} if last_event_id else {})
    assert reply.status == 200, reply.text
    found = []
    for event in reply.text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in event.split("\n"))
        data = json.loads(fields["data"])
        assert fields["event"] == data["type"]
        if usage := data.get("response", data.get("message", data)).get("usage"):
            usage["input_tokens"] += usage.pop("cache_read_input_tokens", 0)
            usage.pop("input_tokens_details", None)
        found.append((fields["id"], data))
    return found


@pytest.mark.parametrize("path", UNSEEDED)
def test_a_stream_with_no_seed_resumes_on_a_new_gateway_from_every_one_of_its_events(server, path):
    whole = events(server, path)
    server.kill("gateway")
    for cut, (event_id, _) in enumerate(whole[:-1], 1):
        assert events(server, path, event_id) == whole[cut:]
    assert call(server, path, UNSEEDED[path] | {"seed": 1}, {"Last-Event-ID": whole[2][0]}).status == 409


@pytest.mark.parametrize("replace", ["kill", "swap"])
def test_stored_responses_outlive_their_gateway(server, replace):
    fields = {"input": "Hi", "max_output_tokens": 20, "extra_body": SEEDED}
    first = responses(server).create(**fields)
    second = responses(server).create(previous_response_id=first.id, **fields)
    getattr(server, replace)("gateway")
    assert responses(server).retrieve(first.id) == first
    assert responses(server).create(previous_response_id=first.id, **fields).output_text == second.output_text


def close_code(connection):
    with pytest.raises(ConnectionClosed) as caught:
        receive(connection)
    return caught.value.rcvd.code


@contextmanager
def crowd(server):
    """Whatever is asked in the block waits for a seat until it ends."""
    with server.client().completions.create(model=server.model, **ENDLESS) as stream:
        next(stream)
        yield


def test_a_swap_lets_a_turn_finish_and_waits_for_no_idle_socket(server):
    fields = {"input": "Hi", "max_output_tokens": 20, **SEEDED}
    client = responses(server)
    with client.connect() as idle, client.connect() as composing, client.connect() as busy:
        calm = turn(idle, **fields)
        composing.send({"type": "response.input.open"})
        receive(composing)
        with crowd(server):
            busy.send({"type": "response.create", **fields})
            receive_until(busy, "response.in_progress")
            server.swap("gateway")
            assert receive(composing)["status"] == 503
            assert (close_code(idle), close_code(composing)) == (1012, 1012)
            assert turn(busy, **fields)["status"] == 503
        assert text_of(receive_until(busy)[-1]["response"]) == text_of(calm)
        assert close_code(busy) == 1012
    wait_until(lambda: "gateway_draining" not in server.rows(), "the old gateway to go")


def test_each_protocol_is_told_of_limits_and_of_shutdown_in_its_own_way(tiny_model):
    limits = ("--rate-limit-requests", 1, "--api-key", "a", "--api-key", "b", "--api-key", "c")
    with serve(tiny_model, *limits, "--shutdown-timeout", 10 * PATIENCE_S) as server:
        claude(server, "a").messages.create(model="", messages=HI, max_tokens=1)
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error") as caught:
            claude(server, "a").messages.create(model="", messages=HI, max_tokens=1)
        assert int(caught.value.response.headers["Retry-After"]) > 0

        with responses(server, api_key="b").connect() as connection:
            connection.send({"type": "response.input.open", "max_output_tokens": 1})
            for event in ("append", "append", "commit"):  # Together they are one request.
                assert receive(connection)["input_tokens"]
                connection.send({"type": f"response.input.{event}", "text": "Hi"})
            assert receive_until(connection)[-1]["response"]["usage"]["output_tokens"] == 1
            assert turn(connection, input="Hi")["status"] == 429

            # A request whose body never comes keeps the server in its grace period.
            holding = begin(server, "/v1/messages", b"", {"X-Api-Key": "c", "Content-Length": "2"})
            server.health()
            server.process.send_signal(signal.SIGTERM)
            assert close_code(connection) == 1001
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            claude(server, "c").messages.create(model="", messages=HI, max_tokens=1)
        holding.close()
        assert server.process.wait(PATIENCE_S) == 0


def test_a_response_that_fails_after_it_has_begun_says_so_on_sse_and_on_a_websocket(server):
    with crowd(server), responses(server).connect() as connection:
        stream = responses(server).create(input="Hi", stream=True, extra_body={"timeout": 2})
        failed = turn(connection, input="Hi", timeout=2)
        assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")
        with pytest.raises(openai.APIError, match="timed out"):
            list(stream)
