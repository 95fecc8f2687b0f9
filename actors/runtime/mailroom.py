"""Numbered edges between actors. Like a core, this has no I/O, so the simulator runs it as it is.

A core can rely on three things:
- What one incarnation sends another arrives once and in order, for as long as both live.
- Nothing arrives from an incarnation that has left the roster.
- It has seen every roster that a message's sender had seen.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from greenroom.actors.runtime.core import Send
from greenroom.messages.cast import Actor, Member, Roster
from greenroom.messages.steps import Step
from greenroom.messages.wire import CoreMessage, Envelope, Post, Probe, Receipt


@dataclass
class _Edge:
    peer: Member
    posted: int = 0
    unacknowledged: deque[Post] = field(default_factory=deque)
    received: int = 0
    gap_reported: bool = False


class Mailroom:
    def __init__(self, actor: Actor, transmit: Callable[[Member, Envelope], None]) -> None:
        self.epoch = 0
        self._actor = actor
        self._transmit = transmit
        self._roster_version = 0
        self._edges: dict[tuple[str, int], _Edge] = {}
        self._newest: dict[str, int] = {}
        self._early: list[Envelope] = []

    def recast(self, roster: Roster) -> list[Envelope]:
        """Take a new roster. Returns the envelopes that were waiting for one, to be opened after the core has it."""
        self._roster_version = roster.version
        self._newest = {member.actor: member.epoch for member in roster.members}
        self._edges = {
            (member.actor, member.epoch): self._edges.get((member.actor, member.epoch)) or _Edge(member)
            for member in roster.members
        }
        early, self._early = self._early, []
        return early

    def post(self, sends: Iterable[Send]) -> None:
        """Send one envelope to each peer that a turn has something for."""
        bundles: dict[tuple[str, int], list[CoreMessage]] = {}
        for to, message, epoch in sends:
            peer: tuple[str, int] = to, epoch or self._newest.get(to, 0)
            bundles.setdefault(peer, []).append(message)
            if isinstance(message, Step):  # Two in one turn would be answered together, and so planned together again.
                self._post(peer, bundles.pop(peer))
        for peer, messages in bundles.items():
            self._post(peer, messages)

    def open(self, envelope: Envelope) -> tuple[CoreMessage, ...]:
        """Returns the messages, if any, that the core should now handle."""
        if envelope.roster > self._roster_version:
            self._early.append(envelope)
            return ()
        edge = self._edges.get((envelope.sender, envelope.epoch))
        if edge is None:
            return ()
        match envelope:
            case Post() if envelope.number == edge.received + 1:
                edge.received, edge.gap_reported = envelope.number, False
                return envelope.messages
            case Post() if envelope.number > edge.received and not edge.gap_reported:
                edge.gap_reported = True
                self._acknowledge(edge, missing=True)
            case Probe():
                self._acknowledge(edge, missing=envelope.number > edge.received)
            case Receipt():
                while edge.unacknowledged and edge.unacknowledged[0].number <= envelope.number:
                    edge.unacknowledged.popleft()
                for post in edge.unacknowledged if envelope.missing else ():
                    self._transmit(edge.peer, post)
        return ()

    def probe(self) -> bool:
        """Repeat the last number on each edge that awaits a receipt. Returns whether there was any."""
        waiting = [edge for edge in self._edges.values() if edge.unacknowledged]
        for edge in waiting:
            self._transmit(edge.peer, Probe(self._actor, self.epoch, self._roster_version, edge.posted))
        return bool(waiting)

    def _post(self, peer: tuple[str, int], messages: list[CoreMessage]) -> None:
        if edge := self._edges.get(peer):
            edge.posted += 1
            post = Post(self._actor, self.epoch, self._roster_version, edge.posted, tuple(messages))
            edge.unacknowledged.append(post)
            self._transmit(edge.peer, post)

    def _acknowledge(self, edge: _Edge, *, missing: bool) -> None:
        self._transmit(edge.peer, Receipt(self._actor, self.epoch, self._roster_version, edge.received, missing))
