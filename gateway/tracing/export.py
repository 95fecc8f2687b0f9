"""Sends spans to the collector from a thread. Past a bounded queue they are dropped, so no stream waits for it."""

import logging
import os
import threading
from collections.abc import Sequence
from importlib.metadata import version

import structlog
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

log = structlog.get_logger()

_LAST_EXPORT_S = 1.0


class Export:
    def __init__(self, exporter: SpanExporter) -> None:
        resource = Resource.create({"service.version": version("greenroom"), "process.pid": os.getpid()})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "greenroom"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_Tactful(exporter)))
        self.tracer = self._provider.get_tracer("greenroom")

    def close(self) -> None:
        """The SDK's own timeouts are many seconds long."""
        (flush := threading.Thread(target=self._provider.force_flush, daemon=True)).start()
        flush.join(_LAST_EXPORT_S)


class _Tactful(SpanExporter, logging.Handler):
    """Says once that the collector has gone, and once that it is back. The SDK would log every try."""

    def __init__(self, exporter: SpanExporter) -> None:
        logging.Handler.__init__(self)
        self._exporter = exporter
        self._complaint = ""
        self._failing = False
        logging.getLogger("opentelemetry").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if ".exporter." in record.name:
            self._complaint = record.getMessage()

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            result = self._exporter.export(spans)
        except Exception as error:
            result, self._complaint = SpanExportResult.FAILURE, type(error).__name__
        was_failing, self._failing = self._failing, result is not SpanExportResult.SUCCESS
        if self._failing and not was_failing:
            log.warning("traces are being dropped", reason=self._complaint)
        elif was_failing and not self._failing:
            log.info("traces are being exported again")
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()
