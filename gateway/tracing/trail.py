"""The spans of one sequence, one for each stage that it passes through."""

from opentelemetry.trace import Span, Tracer, set_span_in_context

from greenroom.messages.cast import Actor
from greenroom.messages.sightings import ACTORS, Sighting


class Trail:
    def __init__(self, tracer: Tracer, parent: Span, choice: int, now_ns: int) -> None:
        self.parent = parent
        self._tracer = tracer
        self._choice = choice
        self._spans: dict[bool, tuple[Span, int]] = {}  # With their starts. The detokenizer's runs beside the others.
        self._last: Sighting | None = None
        self._replica: int | None = None
        self._begin("tokenizer", Actor.TOKENIZER, now_ns)

    def sight(self, sighting: Sighting, replica: int) -> None:
        if self._replica not in (None, replica):
            where = {"greenroom.from_replica": self._replica, "greenroom.replica": replica}
            self.parent.add_event("moved", {"greenroom.choice": self._choice, **where}, sighting.time_ns)
        self._replica = replica
        if sighting.stage == "detokenizer":
            self._enter(sighting)
            return
        last, self._last = self._last, sighting
        if sighting.stage == "queue":  # A new attempt.
            self.end(sighting.time_ns)
        self._end_span(False, sighting.time_ns)
        if last and (last.stage, sighting.stage) == ("unseated", "prefill"):  # Only now is it known not to have ended.
            self.parent.add_event("preempted", {"greenroom.choice": self._choice}, last.time_ns)
            self._enter(Sighting(last.id, "queue", last.time_ns, last.epoch))
        if sighting.stage != "unseated":
            self._enter(sighting)

    def encoded(self, now_ns: int) -> None:
        if not self._last:
            self.end(now_ns)

    def end(self, now_ns: int) -> None:
        for beside in list(self._spans):
            self._end_span(beside, now_ns)

    def _enter(self, sighting: Sighting) -> None:
        span = self._begin(sighting.stage, ACTORS[sighting.stage], sighting.time_ns)
        span.set_attributes({"greenroom.epoch": sighting.epoch, "greenroom.replica": self._replica or 0})
        if sighting.tokens:
            counts = {"greenroom.tokens": sighting.tokens, "greenroom.cached_tokens": sighting.cached_tokens}
            span.set_attributes(counts)

    def _begin(self, name: str, actor: Actor, start_ns: int) -> Span:
        self._end_span(beside := actor is Actor.DETOKENIZER, start_ns)
        about: dict[str, str | int] = {"greenroom.actor": actor.value, "greenroom.choice": self._choice}
        span = self._tracer.start_span(name, set_span_in_context(self.parent), attributes=about, start_time=start_ns)
        self._spans[beside] = span, start_ns
        return span

    def _end_span(self, beside: bool, now_ns: int) -> None:
        if beside in self._spans:
            span, start_ns = self._spans.pop(beside)
            span.end(max(start_ns, now_ns))  # The two may be from the clocks of two machines.
