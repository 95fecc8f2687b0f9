"""The gateway's death, and streams that go on from `Last-Event-ID`."""

import json
import socket
from signal import SIGKILL, SIGSEGV, SIGSTOP

import pytest

from greenroom.gateway.cli.streams import path_for
from tests.chaos.workload import ENDLESS, STREAMED, under_load
from tests.checkpoints import tiny_checkpoint
from tests.servers import PATIENCE_S, serve

UNSEEDED = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "logprobs": True, "ignore_eos": True}


def post(server, body, last_event_id=None):
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
    return server.request(path_for(body), body, headers)


def events(reply):
    """Each one's id and data, less what isn't part of the answer."""
    status, text = reply
    assert status == 200, text
    found = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in event.split("\n"))
        data = fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])
        if data != "[DONE]" and data.get("usage"):
            del data["usage"]["prompt_tokens_details"]
        found.append((fields["id"], data))
    return found


@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP, SIGSEGV], ids=lambda number: number.name)
def test_streams_that_the_gateways_death_cuts_go_on_where_they_were(server, calm, number):
    with under_load(server, calm, STREAMED, may_be_cut=True) as load:
        server.kill("gateway", number)
        load.wait_for_answers()
    assert load.resumes


def test_no_connection_is_refused_while_there_is_no_gateway(server):
    server.kill("gateway_understudy")
    server.kill("gateway")
    connections = [socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) for _ in range(50)]
    for connection in connections:
        with connection:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
            assert connection.makefile("rb").readline().split()[1] == b"200"


def test_the_requests_of_a_dead_gateway_stop(server):
    computed_tokens = server.state("scheduler")["computed_tokens"]
    with server.client().completions.create(model=server.model, **ENDLESS) as stream:
        next(stream)
        server.kill("gateway")
        server.wait_until_idle()
    assert server.state("scheduler")["computed_tokens"] - computed_tokens < ENDLESS["n"] * ENDLESS["max_tokens"]


def test_a_stream_with_no_seed_resumes_from_every_one_of_its_events(server):
    whole = events(post(server, UNSEEDED))
    assert len(whole) > 12
    for cut, (event_id, _) in enumerate(whole[:-1], 1):
        assert events(post(server, UNSEEDED, event_id)) == whole[cut:]


def test_each_choice_resumes_at_its_own_place(server):
    def by_choice(stream):
        parts = [choice for _, data in stream[:-1] for choice in data["choices"]]
        return sorted(parts, key=lambda choice: choice["index"])

    body = UNSEEDED | {"n": 6}
    whole = events(post(server, body))
    for cut in range(1, len(whole), 9):
        assert by_choice(whole[:cut] + events(post(server, body, whole[cut - 1][0]))) == by_choice(whole)


@pytest.mark.thorough
def test_a_stream_resumes_on_a_new_server_of_any_size(server, tiny_model):
    whole = events(post(server, UNSEEDED))
    with serve(tiny_model, "--threads", 1, "--max-num-batched-tokens", 3) as other:
        assert events(post(other, UNSEEDED, whole[4][0])) == whole[5:]


def test_a_server_with_other_weights_refuses_to_resume(server, tmp_path):
    event_id, _ = events(post(server, UNSEEDED))[4]
    with serve(tiny_checkpoint(tmp_path, seed=1)) as other:
        status, text = post(other, UNSEEDED, event_id)
    assert (status, json.loads(text)["error"]["code"]) == (409, "fingerprint_mismatch")


@pytest.mark.parametrize("change", [{"max_tokens": 13}, {"seed": 1}, {"messages": [{"role": "user", "content": "Ho"}]}])
def test_another_request_cannot_resume_a_stream(server, change):
    event_id, _ = events(post(server, UNSEEDED))[4]
    status, text = post(server, UNSEEDED | change, event_id)
    assert (status, json.loads(text)["error"]["code"]) == (409, "request_mismatch")


def test_an_id_that_greenroom_did_not_send_is_a_bad_request(server):
    event_id, _ = events(post(server, UNSEEDED))[4]
    for wrong in ("7", event_id[:30], event_id + "x", "2" + event_id[1:]):
        assert post(server, UNSEEDED, wrong)[0] == 400
