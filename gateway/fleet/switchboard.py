"""A node's core: it puts the requests of each front through to its ledgers. It has no socket or clock."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import structlog
from msgspec.structs import replace

from greenroom.actors.runtime.core import Submit
from greenroom.gateway.fleet.line import Line
from greenroom.gateway.fleet.stays import is_last, only_encodes
from greenroom.gateway.fleet.supplies import Delivery, Pantry, Shelves, needs_of
from greenroom.messages.cast import Drain, Roster
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import media_of
from greenroom.messages.requests import Cancel, Census, Delta, Encoded, Failed, Handover, Load, Request
from greenroom.messages.sessions import (
    Accept,
    Audience,
    Dial,
    Frame,
    Hangup,
    Lack,
    Letter,
    Offer,
    Packet,
    Portion,
    Rebuff,
    Supplied,
)
from greenroom.messages.sightings import Sighting
from greenroom.messages.tiers import Tallies
from greenroom.messages.wire import MESSAGE_VERSION, CoreMessage

log = structlog.get_logger()

MOST_SESSIONS = 1024


@dataclass(eq=False)
class _Cast:
    plan: Plan
    submit: Submit
    roster: Roster | None = None
    turn: list[CoreMessage] = field(default_factory=list)
    curious: defaultdict[type, set["_Session"]] = field(default_factory=lambda: defaultdict(set))  # By the answer.


@dataclass(eq=False, slots=True)
class _Stay:
    """One request, from when a front sends it until it ends here."""

    id: str  # As the ledger knows it. No other stay of any front has it.
    session: "_Session"
    cast: int
    number: int
    steps: list[Request | Handover]  # What the ledger has yet to finish. It has the first, once nothing is lacking.
    needs: dict[str, int]
    lacking: set[str]


class _Session:
    def __init__(self, number: int, call: int, route: bytes, transmit: Callable[[bytes, Packet], None]) -> None:
        self.call = call
        self.route = route  # It changes when TCP reconnects.
        self.line = Line(number, lambda packet: transmit(self.route, packet))
        self.stays: dict[int, _Stay] = {}
        self.outbox: list[Letter] = []
        self.awaited: dict[str, set[_Stay]] = {}  # The contents that the front has been asked for.
        self.deliveries: dict[str, Delivery] = {}
        self.audience = 1


class Switchboard:
    """Call `flush` after anything else, or after several such calls in a row."""

    def __init__(
        self, transmit: Callable[[bytes, Packet], None], shelves: Shelves, first_session: int, patience_beats: int
    ) -> None:
        """`first_session` must be far from that of any other switchboard."""
        self.stays: dict[str, _Stay] = {}
        self.sessions: dict[int, _Session] = {}
        self._transmit = transmit
        self._pantry = Pantry(shelves)
        self._numbers = itertools.count(first_session)
        self._patience_beats = patience_beats
        self._casts: dict[int, _Cast] = {}
        self._unflushed: dict[_Session, None] = {}
        self._draining = False

    def offer(self, cast: int, plan: Plan, submit: Submit) -> None:
        """Fronts learn of it with its first roster."""
        self._casts[cast] = _Cast(plan, submit)

    def withdraw(self, cast: int) -> None:
        self.hang_up()
        self._casts.pop(cast)

    def drain(self) -> None:
        """A front that has no other replica goes on using this one."""
        self._draining = True
        for session, (number, cast) in itertools.product(self.sessions.values(), self._casts.items()):
            if cast.roster:
                self._tell(session, Letter(Drain(), number))

    def hang_up(self) -> None:
        for session in list(self.sessions.values()):
            self._end(session)

    def take(self, route: bytes, packet: Packet) -> None:
        """From a front."""
        if isinstance(packet, Dial):
            self._transmit(route, self._answer(route, packet))
        elif isinstance(packet, Frame) and (session := self.sessions.get(packet.session)):
            session.route = route
            for letter in session.line.take(packet):
                self._read(session, letter)
        elif isinstance(packet, Frame):
            self._transmit(route, Hangup(packet.session))
        elif isinstance(packet, Hangup) and (session := self.sessions.get(packet.session)):
            self._end(session)

    def hear(self, number: int, message: CoreMessage) -> None:
        """From the ledger of that cast."""
        cast = self._casts[number]
        if isinstance(message, Delta | Encoded | Failed):
            if stay := self.stays.get(message.id):
                self._pass_on(stay, message)
        elif isinstance(message, Sighting) and (stay := self.stays.get(message.id)):
            self._tell(stay.session, Letter(replace(message, id=""), stay.cast, stay.number))
        elif isinstance(message, Roster):
            known, cast.roster = cast.roster, replace(message, crashes=())  # Those name other fronts' requests.
            for session in self.sessions.values():
                if known:
                    self._tell(session, Letter(cast.roster, number))
                else:
                    self._introduce(session, number)
        elif isinstance(message, Load | Tallies):
            for session in cast.curious.pop(type(message), ()):
                self._tell(session, Letter(message, number))

    def beat(self) -> None:
        self._pantry.beat()
        for session in list(self.sessions.values()):
            silent = session.line.silent_beats >= self._patience_beats
            if reason := session.line.fault or ("it has fallen silent" if silent else None):
                log.warning("dropping a front's session", reason=reason, requests=len(session.stays))
                self._end(session)
        for session in self.sessions.values():
            session.line.beat()
            if session.audience != len(self.sessions):
                session.audience = len(self.sessions)
                self._tell(session, Letter(Audience(session.audience)))

    def flush(self) -> None:
        while cast := next((cast for cast in self._casts.values() if cast.turn), None):
            turn, cast.turn = cast.turn, []
            cast.submit(*turn)
        sessions, self._unflushed = self._unflushed, {}
        for session in sessions:
            session.line.post(session.outbox)
            session.outbox = []

    def _answer(self, route: bytes, dial: Dial) -> Accept | Rebuff:
        if dial.message_version != MESSAGE_VERSION:
            versions = f"it speaks message version {MESSAGE_VERSION}, and this gateway speaks {dial.message_version}"
            return Rebuff(dial.call, versions)
        if not (session := next((one for one in self.sessions.values() if one.call == dial.call), None)):
            if len(self.sessions) >= MOST_SESSIONS:
                return Rebuff(dial.call, f"it has {MOST_SESSIONS} gateways already")
            number = next(self._numbers)
            self.sessions[number] = session = _Session(number, dial.call, route, self._transmit)
            for cast in self._casts:
                self._introduce(session, cast)
        return Accept(dial.call, session.line.session)

    def _introduce(self, session: _Session, number: int) -> None:
        if (cast := self._casts[number]).roster:
            self._tell(session, Letter(Offer(cast.plan), number))
            if self._draining:
                self._tell(session, Letter(Drain(), number))
            self._tell(session, Letter(cast.roster, number))

    def _read(self, session: _Session, letter: Letter) -> None:
        match message := letter.message:
            case Request() | Handover():
                self._admit(session, letter, message)
            case Cancel() if stay := session.stays.get(letter.stay):
                self._cancel(stay)
            case Census():
                cast = self._casts[letter.cast]
                cast.turn.append(message)
                for answer in (Load, Tallies):
                    cast.curious[answer].add(session)
            case Portion():
                if message.digest not in session.deliveries:
                    session.deliveries[message.digest] = self._pantry.shelves.receive(message.digest)
                session.deliveries[message.digest].write(message)
            case Supplied():
                self._store(session, message.digest)

    def _admit(self, session: _Session, letter: Letter, message: Request | Handover) -> None:
        own_id, needs = f"{message.id}@{session.line.session:x}.{letter.stay}", needs_of(message)
        steps = _steps(message, own_id)
        lacking = {digest for digest in needs if not self._pantry.take(digest)}
        stay = _Stay(own_id, session, letter.cast, letter.stay, steps, needs, lacking)
        self.stays[own_id] = session.stays[stay.number] = stay
        for digest in sorted(lacking):
            if digest not in session.awaited:
                self._tell(session, Letter(Lack(digest)))
            session.awaited.setdefault(digest, set()).add(stay)
        self._advance(stay)

    def _store(self, session: _Session, digest: str) -> None:
        """A front stops short only once it has cancelled all that waited."""
        delivery = session.deliveries.pop(digest, None) or self._pantry.shelves.receive(digest)
        if session.awaited.get(digest):
            delivery.keep(partial(self._stored, session, digest))
        else:
            session.awaited.pop(digest, None)
            delivery.discard()

    def _stored(self, session: _Session, digest: str, problem: str | None) -> None:
        for stay in sorted(session.awaited.pop(digest), key=lambda stay: stay.number):
            if not problem and self._pantry.take(digest):
                stay.lacking.remove(digest)
                self._advance(stay)
            else:
                reason = f"A replica couldn't take in the request's file or adapter: {problem or 'it has gone'}."
                self._pass_on(stay, Failed(stay.id, "unavailable", reason))

    def _advance(self, stay: _Stay) -> None:
        if not stay.lacking:
            self._casts[stay.cast].turn.append(stay.steps[0])

    def _pass_on(self, stay: _Stay, news: Encoded | Delta | Failed) -> None:
        if isinstance(news, Encoded) and stay.steps[1:]:
            del stay.steps[0]
            self._advance(stay)
            return
        self._tell(stay.session, Letter(replace(news, id=""), stay.cast, stay.number))
        if is_last(news, encode_only=only_encodes(stay.steps[0])):
            self._close(stay)

    def _cancel(self, stay: _Stay) -> None:
        self._casts[stay.cast].turn.append(Cancel(stay.id))
        self._close(stay)

    def _close(self, stay: _Stay) -> None:
        del self.stays[stay.id], stay.session.stays[stay.number]
        for digest, beats in stay.needs.items():
            if digest in stay.lacking:
                stay.session.awaited.get(digest, set()).discard(stay)
            else:
                self._pantry.give_back(digest, beats)

    def _end(self, session: _Session) -> None:
        for stay in list(session.stays.values()):
            self._cancel(stay)
        for delivery in session.deliveries.values():
            delivery.discard()
        for cast in self._casts.values():
            for sessions in cast.curious.values():
                sessions.discard(session)
        del self.sessions[session.line.session]
        self._unflushed.pop(session, None)
        self._transmit(session.route, Hangup(session.line.session))

    def _tell(self, session: _Session, letter: Letter) -> None:
        session.outbox.append(letter)
        self._unflushed[session] = None


def _steps(message: Request | Handover, own_id: str) -> list[Request | Handover]:
    """A job with media is tokenized once more, since that is what decodes them into this node's store."""
    if isinstance(message, Request):
        return [replace(message, id=own_id)]
    request = replace(message.request, id=own_id)
    decoding = [Handover(own_id, request)] if message.job and media_of(request.prompt) else []
    return [*decoding, replace(message, id=own_id, request=request)]
