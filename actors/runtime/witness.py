"""Reads, from what a core sends, when each request enters a stage. So no core needs to know of tracing."""

from collections.abc import Iterable, Iterator

from greenroom.actors.runtime.core import Outside, Send
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.pages import Release
from greenroom.messages.requests import Begin, Cancel, Delta, Failed
from greenroom.messages.sightings import ACTORS, Sighting, Stage
from greenroom.messages.steps import Join, Tokens
from greenroom.messages.wire import CoreMessage


class Witness:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._awaited: set[str] = set()  # The requests whose next token begins a stage.
        self._schedulers: list[int] = []

    def watch(self, received: Iterable[CoreMessage], sends: Iterable[Send], roster: Roster, now_ns: int) -> list[Send]:
        """Takes one turn. What it returns is to be sent ahead of the turn's own."""
        messages = (send.message for send in sends)
        if self._actor is Actor.SCHEDULER:
            return self.pass_on(self._at_scheduler(messages, roster, now_ns), roster)
        if self._actor is Actor.DETOKENIZER:
            return self.pass_on(self._at_detokenizer(received, messages, roster, now_ns), roster)
        return []

    def pass_on(self, sightings: Iterable[CoreMessage], roster: Roster) -> list[Send]:
        """While a gateway drains there are two, and each ignores the other's requests."""
        if self._actor is Actor.DETOKENIZER:
            return [Send(Actor.GATEWAY, one, epoch) for one in sightings for epoch in roster.epochs(Actor.GATEWAY)]
        return [Send(Actor.DETOKENIZER if self._actor is Actor.SCHEDULER else Outside.CLIENT, one) for one in sightings]

    def _at_scheduler(self, sent: Iterable[CoreMessage], roster: Roster, now_ns: int) -> Iterator[Sighting]:
        for message in sent:
            match message:
                case Begin():
                    yield _sighting(message.id, "queue", now_ns, roster)
                case Join():
                    self._awaited.add(message.id)
                    yield _sighting(message.id, "prefill", now_ns, roster, len(message.tokens), message.computed)
                case Tokens() if self._awaited:
                    for request_id in self._take(sample.id for sample in message.samples):
                        yield _sighting(request_id, "decode", now_ns, roster)
                case Release():
                    self._awaited.discard(message.id)
                    yield _sighting(message.id, "unseated", now_ns, roster)
                case Cancel():
                    self._awaited.discard(message.id)

    def _at_detokenizer(
        self, received: Iterable[CoreMessage], sent: Iterable[CoreMessage], roster: Roster, now_ns: int
    ) -> Iterator[Sighting]:
        for message in received:
            match message:
                case Begin():
                    self._awaited.add(message.id)
                case Cancel() | Failed():
                    self._awaited.discard(message.id)
                case Roster() if (epochs := message.epochs(Actor.SCHEDULER)) != self._schedulers:
                    self._schedulers = epochs
                    self._awaited.clear()
        if self._awaited:
            for request_id in self._take(message.id for message in sent if isinstance(message, Delta | Failed)):
                yield _sighting(request_id, "detokenizer", now_ns, roster)

    def _take(self, request_ids: Iterable[str]) -> Iterator[str]:
        for request_id in request_ids:
            if request_id in self._awaited:
                self._awaited.remove(request_id)
                yield request_id


def _sighting(request_id: str, stage: Stage, now_ns: int, roster: Roster, *counts: int) -> Sighting:
    return Sighting(request_id, stage, now_ns, max(roster.epochs(ACTORS[stage]), default=0), *counts)
