"""The parts of a gateway that tracing replaces. With tracing off they are the plain ones, and the SDK isn't loaded."""

import os
import re
from collections.abc import Callable, Sequence
from importlib import import_module

from aiohttp.typedefs import Middleware

from greenroom.actors.runtime.core import StartError
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http.booth import Booth
from greenroom.messages.config import Options

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])"
# For each protocol: the package of its exporter, what an endpoint must match, and one that does.
_PROTOCOLS = {
    "grpc": ("grpc", rf"(?:(?:grpc|https?)://)?{_HOST}:\d{{1,5}}/?", "http://HOST:4317"),
    "http/protobuf": ("http", rf"https?://{_HOST}(?::\d{{1,5}})?/\S+", "http://HOST:4318/v1/traces"),
}


class Parts:
    def __init__(self) -> None:
        self.booth: Callable[..., Booth] = Booth
        self.exchange: Callable[..., Exchange] = Exchange
        self.middlewares: Sequence[Middleware] = ()

    def close(self) -> None:
        """The gateway is about to end."""


def choose_parts(options: Options) -> Callable[[], Parts]:
    """Does the imports, and starts no thread, so an understudy may call it. Raises StartError."""
    if (endpoint := options.otlp_traces_endpoint) is None:
        return Parts
    protocol = next(filter(None, map(os.getenv, _PROTOCOL_VARIABLES)), "grpc")
    if protocol not in _PROTOCOLS:
        raise StartError(f"{_PROTOCOL_VARIABLES[0]} must be {' or '.join(_PROTOCOLS)}, and not {protocol!r}")
    package, pattern, example = _PROTOCOLS[protocol]
    if not re.fullmatch(pattern, endpoint, re.ASCII):
        raise StartError(
            f"--otlp-traces-endpoint must be like {example} for {protocol}. {_PROTOCOL_VARIABLES[0]} sets the protocol"
        )
    try:
        exporter = import_module(f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter").OTLPSpanExporter
        from greenroom.gateway.tracing.parts import TracedParts
    except ImportError as error:
        raise StartError(
            "--otlp-traces-endpoint needs OpenTelemetry: in Greenroom's clone, pip install '.[tracing]'"
        ) from error
    security = {"insecure": not endpoint.startswith("https:")} if protocol == "grpc" else {}
    return lambda: TracedParts(exporter(endpoint=endpoint, **security))
