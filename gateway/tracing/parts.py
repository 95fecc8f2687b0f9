"""A span for each HTTP request, within it one for each answer, and within that a trail for each sequence."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from greenroom.gateway.answer import Answer
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http.booth import Booth
from greenroom.gateway.http.team import Team
from greenroom.gateway.replicas.replica import Replica
from greenroom.gateway.tracing.conventions import about_answer, about_requests, operation
from greenroom.gateway.tracing.export import Export
from greenroom.gateway.tracing.switch import Parts
from greenroom.gateway.tracing.trail import Trail
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Delta, Encoded, Failed, Request
from greenroom.messages.sightings import Sighting
from greenroom.messages.wire import CoreMessage

MOST_TRAILS = 8  # For one answer, which may have thousands of inputs.

Trails = dict[str, Trail]  # By request id.


class TracedParts(Parts):
    def __init__(self, exporter: SpanExporter) -> None:
        self._export = Export(exporter)
        trails: Trails = {}
        self.booth = partial(TracedBooth, trails)
        self.exchange = partial(TracedExchange, self._export.tracer, trails)
        self.middlewares = [self._trace]

    def close(self) -> None:
        self._export.close()

    @web.middleware
    async def _trace(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Probes, scrapes and unknown paths get no span. No span has an exception, whose text may quote a prompt."""
        resource = request.match_info.route.resource
        if not (resource and (request.method == hdrs.METH_POST or request.headers.get(hdrs.UPGRADE))):
            return await handler(request)
        about = {"http.request.method": request.method, "http.route": resource.canonical, "url.scheme": request.scheme}
        with self._export.tracer.start_as_current_span(
            f"{request.method} {resource.canonical}",
            TraceContextTextMapPropagator().extract(request.headers),
            SpanKind.SERVER,
            {**about, "greenroom.actor": Actor.GATEWAY.value},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            response = await handler(request)
            span.set_attribute("http.response.status_code", int(response.status))
            if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                _fail(span, str(int(response.status)))
            return response


class TracedExchange(Exchange):
    def __init__(self, tracer: Tracer, trails: Trails, plan: Plan, *others: Any) -> None:
        super().__init__(plan, *others)
        self._tracer = tracer
        self._trails = trails
        self._plan = plan
        self._finish_reasons: dict[str, str] = {}  # Has a key for each request whose span wants one.

    @contextmanager
    def ask(self, requests: Sequence[Request], *terms: Any, **more_terms: Any) -> Iterator[Answer]:
        name = f"{operation(self._plan, requests[0])} {self._plan.served_name}"
        span = self._tracer.start_span(name, attributes=about_requests(self._plan, requests))
        followed = [request.id for request in requests[:MOST_TRAILS] if span.is_recording()]
        for choice, request_id in enumerate(followed):
            self._trails[request_id] = Trail(self._tracer, span, choice, time.time_ns())
        if followed and not self._plan.model.pooler:
            self._finish_reasons |= {request.id: "" for request in requests}
        answer = None
        try:
            with super().ask(requests, *terms, **more_terms) as answer:
                yield answer
        finally:
            for request_id in followed:
                self._trails.pop(request_id).end(time.time_ns())
            if reasons := [reason for request in requests if (reason := self._finish_reasons.pop(request.id, ""))]:
                span.set_attribute("gen_ai.response.finish_reasons", reasons)
            if answer and followed:
                span.set_attributes({**about_answer(self._plan, requests, answer), "greenroom.outcome": answer.outcome})
                if answer.failure:
                    _fail(span, answer.failure.kind)
            span.end()

    def deliver(self, message: Encoded | Delta | Failed) -> None:
        super().deliver(message)
        if isinstance(message, Delta):
            if not message.finish_reason:
                return
            if message.id in self._finish_reasons:
                self._finish_reasons[message.id] = message.finish_reason
        if trail := self._trails.get(message.id):
            (trail.encoded if isinstance(message, Encoded) else trail.end)(time.time_ns())


class TracedBooth(Booth):
    def __init__(self, trails: Trails, replica: Replica, join: Callable[[], Team], staffed: list[Booth]) -> None:
        super().__init__(replica, join, staffed)
        self._trails = trails

    def deliver(self, message: CoreMessage) -> None:
        replica = self.replica
        if isinstance(message, Sighting):
            if message.id in replica.running and (trail := self._trails.get(message.id)):
                trail.sight(message, replica.number)
            return
        if isinstance(message, Roster):
            self._note_restarts(message)
        super().deliver(message)

    def _note_restarts(self, roster: Roster) -> None:
        replica = self.replica
        known = {(member.actor, member.epoch) for member in replica.roster.members}
        spans = {trail.parent for one in replica.running | replica.encoding if (trail := self._trails.get(one))}
        for member in roster.members:
            if (member.actor, member.epoch) not in known and member.actor is not Actor.GATEWAY:
                about = {"greenroom.epoch": member.epoch, "greenroom.replica": replica.number}
                for span in spans:
                    span.add_event("restarted", {"greenroom.actor": member.actor.value, **about})


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
