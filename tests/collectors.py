"""OTLP receivers on loopback, which keep the spans that they are sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.servers import wait_until

ENVIRONMENT = {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_EXPORTER_OTLP_TIMEOUT": "1", "no_proxy": "127.0.0.1"}


class Span(NamedTuple):
    name: str
    trace: str
    id: str
    parent: str
    start_ns: int
    end_ns: int
    attributes: dict
    events: list


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.endpoint, self.spans, self.resource, self.received = None, [], {}, b""
        self.stuck = False  # It takes calls, and answers none.

    def Export(self, request, context=None):
        if self.stuck:
            wait_until(lambda: not context.is_active())
            return otlp.ExportTraceServiceResponse()
        self.received += request.SerializeToString()
        for batch in request.resource_spans:
            self.resource = _plain(batch.resource.attributes)
            self.spans += [_span(span) for scope in batch.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Its spans in order of their starts, once the HTTP request's has come, which is the last to end."""
        wait_until(lambda: any(x.trace == trace_id and "http.route" in x.attributes for x in self.spans), "a trace")
        return sorted((span for span in self.spans if span.trace == trace_id), key=lambda span: span.start_ns)


@contextmanager
def grpc_collector():
    with ThreadPoolExecutor(2) as threads:
        collector, server = Collector(), grpc.server(threads)
        otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
        collector.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield collector
        finally:
            server.stop(0).wait()


@contextmanager
def http_collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            collector.Export(
                otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response_only(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        collector.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        try:
            yield collector
        finally:
            server.shutdown()


def _span(span):
    ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
    events = [(event.name, _plain(event.attributes)) for event in span.events]
    return Span(span.name, *ids, span.start_time_unix_nano, span.end_time_unix_nano, _plain(span.attributes), events)


def _plain(attributes):
    return {pair.key: _value(pair.value) for pair in attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
