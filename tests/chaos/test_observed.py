"""One server of two replicas, with traces and JSON logs, through kills and the loss of its collector."""

import json
import os
import secrets
import signal
from contextlib import closing

import pytest

from tests.calls import Reply, begin, call
from tests.collectors import ENVIRONMENT, grpc_collector
from tests.commands import command
from tests.servers import ONE_THREAD, serve, wait_until

KEY, SECRET, CALLER = "sk-the-operators-key", "pelican", "b7ad6b7169203331"
LONG = {"prompt": f"The word is {SECRET}", "seed": 1, "max_tokens": 1500, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def collector():
    with grpc_collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    return tmp_path_factory.mktemp("journal")


@pytest.fixture(scope="module")
def server(tiny_model, collector, journal):
    flags = "--data-parallel-size", 2, "--kv-cache-memory-bytes", "32M", "--served-model-name", "tiny"
    flags += "--otlp-traces-endpoint", collector.endpoint, "--log-format", "json", "--api-key", KEY, "--record", journal
    with serve(tiny_model, *ONE_THREAD, *flags, env=ENVIRONMENT) as server:
        yield server


@pytest.fixture(scope="module")
def untraced(_tiny_server):
    return text_of(call(_tiny_server, "/v1/completions", LONG))


def text_of(reply):
    return [event["choices"][0]["text"] for event in reply.events]


def traced(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}", "Authorization": f"Bearer {KEY}"}


def lines(server, event):
    """Every line must be JSON."""
    return [line for line in map(json.loads, server.log.rpartition("\n")[0].split("\n")) if line["event"] == event]


def stream_through(server, harm):
    """`harm` gets the replica that has the stream, once a token has come. Returns the trace's id and the text."""
    trace_id, headers = traced()
    with closing(begin(server, "/v1/completions", LONG, headers)) as connection, connection.getresponse() as response:
        first = response.readline()
        harm(next(one for one in map(server.replica, (0, 1)) if one.rows()["scheduler"].queue_depth))
        return trace_id, text_of(Reply(response.status, response.headers, (first + response.read()).decode()))


def stages(spans, *attributes):
    return [(x.name, *(x.attributes.get(f"greenroom.{name}") for name in attributes)) for x in spans[2:]]


def test_a_chat_is_a_tree_of_spans_under_its_callers(server, collector):
    trace_id, headers = traced()
    body = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 9, "ignore_eos": True, "temperature": 0.5}
    reply = call(server, "/v1/chat/completions", body, headers).json
    request, chat, *children = spans = collector.trace(trace_id)
    assert (request.name, request.parent) == ("POST /v1/chat/completions", CALLER)
    assert (chat.name, chat.parent, {child.parent for child in children}) == ("chat tiny", request.id, {chat.id})
    assert stages(spans, "actor") == [
        ("tokenizer", "tokenizer"),
        ("queue", "scheduler"),
        ("prefill", "executor"),
        ("decode", "executor"),
        ("detokenizer", "detokenizer"),
    ]
    assert all(chat.start_ns <= child.start_ns <= child.end_ns <= chat.end_ns for child in children)
    queue, prefill, decode = children[1:4]
    assert (queue.end_ns, prefill.end_ns) == (prefill.start_ns, decode.start_ns)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 9,
    }
    assert {name: chat.attributes[name] for name in expected} == expected
    assert (collector.resource["service.name"], chat.events) == ("greenroom", [])


def test_refusals_are_traced_and_a_caller_may_ask_for_no_trace(server, collector):
    (unsampled, quietly), (refused, headers), (keyless, wrong) = traced("00"), traced(), traced()
    assert call(server, "/v1/completions", {"prompt": "Hi", "max_tokens": 1}, quietly).status == 200
    assert call(server, "/v1/completions", {"prompt": "Hi"}, {**headers, "traceparent": SECRET}).status == 200
    assert call(server, "/v1/completions", {"prompt": SECRET * 2000}, headers).status == 400
    assert call(server, "/v1/completions", {}, {**wrong, "Authorization": "Bearer no"}).status == 401
    assert [span.attributes.get("error.type") for span in collector.trace(refused)] == [None, "invalid", None]
    assert [span.attributes["http.response.status_code"] for span in collector.trace(keyless)] == [401]
    assert unsampled not in {span.trace for span in collector.spans}


def test_a_crash_shows_in_the_trace_and_the_log_and_changes_no_token(server, collector, untraced):
    victims = []

    def crash(replica):
        victims.append(replica.kill("executor", signal.SIGSEGV))
        assert server.probes() == (200, 200)

    trace_id, text = stream_through(server, crash)
    assert text == untraced
    spans = collector.trace(trace_id)
    computing = [stage for stage in stages(spans, "epoch") if stage[0] in ("prefill", "decode")]
    assert computing == [("prefill", 1), ("decode", 1), ("prefill", 2), ("decode", 2)]
    assert [(name, about["greenroom.actor"]) for name, about in spans[1].events] == [("restarted", "executor")]
    written = wait_until(lambda: [line for line in lines(server, "output") if line["pid"] in victims])
    assert "Segmentation fault" in written[0]["text"]
    assert [line["child"] for line in lines(server, "died")] == ["executor"]


def test_a_move_to_another_replica_shows_in_the_trace(server, collector, untraced):
    def wipe_out(replica):
        rows = replica.rows()
        for name in ("detokenizer_understudy", "detokenizer"):
            os.kill(rows[name].pid, signal.SIGKILL)

    trace_id, text = stream_through(server, wipe_out)
    assert text == untraced
    spans = collector.trace(trace_id)
    [moved] = [about for name, about in spans[1].events if name == "moved"]
    decoders = [replica for name, replica in stages(spans, "replica") if name == "decode"]
    assert decoders == [moved["greenroom.from_replica"], moved["greenroom.replica"]]
    assert set(decoders) == {0, 1}


def test_a_collector_that_hangs_costs_its_spans_and_two_lines(server, collector):
    body, headers = {**LONG, "max_tokens": 5}, traced()[1]
    calm = text_of(call(server, "/v1/completions", body, headers))
    collector.stuck = True
    for _ in range(20):
        assert text_of(call(server, "/v1/completions", body, headers)) == calm
    assert "DEADLINE_EXCEEDED" in wait_until(lambda: lines(server, "traces are being dropped"))[0]["reason"]
    collector.stuck = False
    call(server, "/v1/completions", body, headers)
    wait_until(lambda: lines(server, "traces are being exported again"))
    assert server.replica(0).restarts()["gateway"] == 0


def test_a_traced_journal_replays(server, journal):
    for actor in ("gateway", "scheduler"):
        assert "all match" in command("replay", journal, actor, "--replica", 0).stdout


def test_no_span_or_line_has_a_prompt_or_a_key(server, collector):
    trace_id, headers = traced()
    call(server, "/v1/completions", {**LONG, "max_tokens": 1, "stop": SECRET, "cache_salt": SECRET}, headers)
    assert collector.trace(trace_id)
    for secret in (SECRET, KEY):
        assert secret.encode() not in collector.received and secret not in server.log


def test_start_up_is_logged_as_json(server):
    [starting], [planned], [ready] = (lines(server, event) for event in ("starting", "planned", "ready"))
    assert (starting["replicas"], planned["threads"], ready["url"]) == (2, 1, server.url)
    assert (ready["level"], ready["actor"], ready["pid"]) == ("info", "supervisor", server.pid)
