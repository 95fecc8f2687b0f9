"""Tracing with no server. tests/chaos/test_observed.py has one."""

import itertools
import random
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.util.re import parse_env_headers

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.witness import Witness
from greenroom.gateway.tracing.switch import choose_parts
from greenroom.gateway.tracing.trail import Trail
from greenroom.messages.cast import Actor
from greenroom.messages.config import Options
from tests.collectors import ENVIRONMENT, http_collector
from tests.simulation.calm import Calm

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


def follow(calm, clients):
    """Runs them to their ends under a witness of the scheduler. Returns the stages and events of each."""
    exporter, provider, clock = InMemorySpanExporter(), TracerProvider(), itertools.count(1)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer, witness = provider.get_tracer("test"), Witness(Actor.SCHEDULER)
    trails = {one.request.id: Trail(tracer, tracer.start_span("answer"), n, 1) for n, one in enumerate(clients)}
    core = calm.world.player(Actor.SCHEDULER).core
    handle = core.handle

    def watched(*messages):
        sends = handle(*messages)
        for _, sighting, _ in witness.watch(messages, sends, core.roster, next(clock)):
            trails[sighting.id].sight(sighting, 0)
        return sends

    core.handle = watched
    calm.finish()
    assert not witness._awaited
    spans = exporter.get_finished_spans()
    return [
        ([x.name for x in spans if x.attributes["greenroom.choice"] == n], [x.name for x in trail.parent.events])
        for n, trail in enumerate(trails.values())
    ]


def test_an_answer_of_one_token_has_no_decode():
    calm = Calm()
    assert follow(calm, [calm.ask(calm.prompt(70), max_tokens=1)]) == [(["tokenizer", "queue", "prefill"], [])]


def test_a_preempted_sequence_is_seen_to_queue_and_prefill_again():
    calm = Calm(pages=8)
    calm.scheduler.forecast.least_tokens = 1
    may_stop = {"max_tokens": 100, "stop": ("never comes",)}  # Or admission would count on the whole length.
    kept, preempted = follow(calm, [calm.ask(calm.prompt(4), **may_stop) for _ in range(2)])
    assert kept == (["tokenizer", "queue", "prefill", "decode"], [])
    assert calm.scheduler.preemptions == 1
    assert preempted == (["tokenizer", *["queue", "prefill", "decode"] * 2], ["preempted"])


def test_spans_go_over_http_too_and_the_last_ones_are_sent_at_the_end(monkeypatch):
    for name, value in {**ENVIRONMENT, PROTOCOL: "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "999999"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    monkeypatch.setattr("greenroom.gateway.tracing.export._LAST_EXPORT_S", 60)
    with http_collector() as collector:
        parts = choose_parts(Options(otlp_traces_endpoint=collector.endpoint))()
        parts._export.tracer.start_span("last").end()
        parts.close()
        assert ([span.name for span in collector.spans], collector.resource["service.name"]) == (["last"], "mine")


@pytest.mark.parametrize(
    ("protocol", "endpoint", "cause"),
    [
        ("", "", "must be like http://HOST:4317 for grpc"),
        ("", "http://127.0.0.1:1/v1/traces", f"{PROTOCOL} sets the protocol"),
        ("grpc", "https://user:password@127.0.0.1:1", "must be like"),
        ("http/protobuf", "http://127.0.0.1:1", "must be like http://HOST:4318/v1/traces"),
        ("http/json", "http://127.0.0.1:1/v1/traces", "must be grpc or http/protobuf"),
    ],
)
def test_an_endpoint_that_cannot_work_is_refused(monkeypatch, protocol, endpoint, cause):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(StartError, match=cause):
        choose_parts(Options(otlp_traces_endpoint=endpoint))


def test_no_header_that_the_sdk_would_quote_in_the_log_gets_to_it(monkeypatch, caplog):
    chance, accepted = random.Random(0), []
    odd = ["a=" + "".join(chance.choices('ab =,;:"\\%\t\né', k=4)) for _ in range(1000)]
    for headers in ("Authorization=Bearer sk-1/+==, b=%20", "Authorization: Bearer sk-1", *odd):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", headers)
        try:
            choose_parts(Options(otlp_traces_endpoint="127.0.0.1:1"))
            accepted.append(parse_env_headers(headers, liberal=True))
        except StartError as refusal:
            assert str(refusal).startswith("OTEL_EXPORTER_OTLP_HEADERS must be") and "sk-1" not in str(refusal)
    assert (accepted[0], caplog.messages) == ({"authorization": "Bearer sk-1/+==", "b": ""}, [])


@pytest.mark.parametrize(
    ("endpoint", "variable", "insecure"),
    [
        ("127.0.0.1:1", "", True),
        ("127.0.0.1:1", "false", False),
        ("grpc://127.0.0.1:1", "True", True),
        ("http://127.0.0.1:1", "false", True),
        ("https://127.0.0.1", "true", False),
    ],
)
def test_the_scheme_or_else_the_variable_turns_on_tls(monkeypatch, endpoint, variable, insecure):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_INSECURE", variable)
    monkeypatch.setattr("greenroom.gateway.tracing.parts.TracedParts", lambda exporter: exporter)
    assert choose_parts(Options(otlp_traces_endpoint=endpoint))()._insecure is insecure


def test_a_gateway_needs_the_extra_only_to_trace():
    code = """if True:
        import sys
        sys.modules["opentelemetry"] = sys.modules["grpc"] = None
        from greenroom.gateway.actor import Options, choose_parts
        choose_parts(Options())().close()
        choose_parts(Options(otlp_traces_endpoint="127.0.0.1:1"))
    """
    ended = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert ended.stderr.endswith("needs OpenTelemetry: in Greenroom's clone, pip install '.[tracing]'\n")
