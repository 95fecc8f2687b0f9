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
_HEADER_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS")
_INSECURE_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE")
_HEADER = r"[\w!#$%&'*+.^`|~-]+[ \t]*=[ \t]*[ !#-+\--:<-\[\]-~]*"  # The value has no quote, semicolon or backslash.
_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])"
# For each protocol: the package of its exporter, what an endpoint must match, and one that does.
_PROTOCOLS = {
    "grpc": ("grpc", rf"(?:(?:(?:grpc|https?)://)?{_HOST}:\d{{1,5}}|https://{_HOST})/?", "http://HOST:4317"),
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
    """Does the imports, and starts no thread, so an understudy may call it. It and its result raise StartError."""
    if (endpoint := options.otlp_traces_endpoint) is None:
        return Parts
    protocol = _first_set(_PROTOCOL_VARIABLES) or "grpc"
    if protocol not in _PROTOCOLS:
        raise StartError(f"{_PROTOCOL_VARIABLES[0]} must be {' or '.join(_PROTOCOLS)}, and not {protocol!r}")
    package, pattern, example = _PROTOCOLS[protocol]
    if not re.fullmatch(pattern, endpoint, re.ASCII):
        raise StartError(
            f"--otlp-traces-endpoint must be like {example} for {protocol}. {_PROTOCOL_VARIABLES[0]} sets the protocol"
        )
    _check_headers()
    try:
        exporter = import_module(f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter").OTLPSpanExporter
        from greenroom.gateway.tracing.parts import TracedParts
    except ImportError as error:
        raise StartError(
            "--otlp-traces-endpoint needs OpenTelemetry: in Greenroom's clone, pip install '.[tracing]'"
        ) from error
    security = {"insecure": not _wants_tls(endpoint)} if protocol == "grpc" else {}

    def make() -> Parts:
        try:
            return TracedParts(exporter(endpoint=endpoint, **security))
        except Exception as error:  # The SDK has no one type for them.
            raise StartError(f"OpenTelemetry refuses one of the OTEL_ variables: {error}") from error

    return make


def _wants_tls(endpoint: str) -> bool:
    """As in OTLP's specification, the variables count only if the scheme is neither http nor https."""
    if endpoint.startswith(("http://", "https://")):
        return endpoint.startswith("https")
    return _first_set(_INSECURE_VARIABLES).lower() not in ("", "true")


def _check_headers() -> None:
    """The SDK would log one that it can't parse, and they hold the collector's key."""
    for variable in _HEADER_VARIABLES:
        headers = filter(None, (header.strip(" \t") for header in os.getenv(variable, "").split(",")))
        if not all(re.fullmatch(_HEADER, header, re.ASCII) for header in headers):
            raise StartError(f"{variable} must be like name=value,name=value, with the values URL-encoded")


def _first_set(variables: Sequence[str]) -> str:
    return next(filter(None, map(os.getenv, variables)), "")
