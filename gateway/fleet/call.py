"""A front's one try at a session with a node, and that session for as long as it lasts. It has no socket or clock."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from greenroom.gateway.fleet.line import Line
from greenroom.gateway.fleet.stays import is_last, only_encodes
from greenroom.gateway.fleet.supplies import Read, Supplier, needs_of
from greenroom.gateway.replicas.replica import Replica
from greenroom.messages.cast import Drain, Roster
from greenroom.messages.requests import Cancel, Census, Delta, Encoded, Failed, Handover, Load, Request
from greenroom.messages.sessions import Accept, Audience, Dial, Frame, Hangup, Lack, Letter, Node, Offer, Packet, Rebuff
from greenroom.messages.sightings import Sighting
from greenroom.messages.tiers import Tallies
from greenroom.messages.wire import MESSAGE_VERSION, CoreMessage


class Wire(Protocol):
    """To one node. It may lose any packet."""

    def send(self, packet: Packet) -> None: ...

    def close(self) -> None: ...


class Stall(Protocol):
    """Where a replica's news goes. It has the replica in a router from its first canary until it is closed."""

    def deliver(self, message: CoreMessage) -> None: ...

    def shun(self) -> None:
        """The replica is to get new requests only if no other is fit."""

    def close(self) -> None: ...


@dataclass(eq=False)
class Remote:
    replica: Replica
    stall: Stall
    lost_beats: int = 0  # Since its session ended.


class _Stay(NamedTuple):
    id: str
    encode_only: bool
    needs: tuple[str, ...]


class Call:
    def __init__(self, node: Node, number: int, wire: Wire, read: Read, welcome: Callable[[Replica], Stall]) -> None:
        self.node = node
        self.number = number
        self.remotes: dict[int, Remote] = {}
        self.line: Line | None = None
        self.hung_up = False
        self.refusal: str | None = None  # Why there will be no session.
        self._wire = wire
        self._read = read
        self._welcome = welcome
        self._supplier: Supplier | None = None
        self._unanswered_beats = 0
        self._audience = 1
        self._stays: dict[int, _Stay] = {}
        self._numbers: dict[tuple[int, str], int] = {}  # By cast and id.
        self._next_numbers = itertools.count(1)
        wire.send(Dial(number, MESSAGE_VERSION))

    @property
    def silent_beats(self) -> int:
        return self.line.silent_beats if self.line else self._unanswered_beats

    def take(self, packet: Packet) -> bool:
        """Returns whether a replica has come or changed."""
        changed = False
        match packet:
            case Frame() if self.line and self._supplier and packet.session == self.line.session:
                for letter in self.line.take(packet):
                    changed |= not self.line.fault and self._read_letter(letter)
                self._supplier.send()
            case Accept() if packet.call == self.number and not self.line:
                self.line = Line(packet.session, self._wire.send)
                self._supplier = Supplier(self.line, self._read)
            case Rebuff() if packet.call == self.number:
                self.refusal = packet.reason
            case Hangup() if self.line and packet.session == self.line.session:
                self.hung_up = True
        return changed

    def beat(self) -> None:
        if self.line:
            self.line.beat()
        else:
            self._unanswered_beats += 1
            self._wire.send(Dial(self.number, MESSAGE_VERSION))

    def close(self) -> None:
        """From here on its replicas swallow what they are given."""
        if self.line and self._supplier:
            self._wire.send(Hangup(self.line.session))
            self._supplier.close()
        self.line = None
        self._wire.close()

    def _submit(self, cast: int, *messages: CoreMessage) -> None:
        if not (self.line and self._supplier):
            return
        letters = []
        for message in messages:
            if isinstance(message, Request | Handover):
                self._numbers[cast, message.id] = number = next(self._next_numbers)
                self._stays[number] = stay = _Stay(message.id, only_encodes(message), tuple(needs_of(message)))
                self._supplier.needed.update(stay.needs)
                letters.append(Letter(message, cast, number))
            elif isinstance(message, Cancel) and (cast, message.id) in self._numbers:
                letters.append(Letter(Cancel(""), cast, self._end_stay(cast, message.id)))
            elif isinstance(message, Census):
                letters.append(Letter(message, cast))
        if letters:
            self.remotes[cast].replica.letters_to += sum(one.stay > 0 for one in letters)
            self.line.post(letters)

    def _read_letter(self, letter: Letter) -> bool:
        assert self.line and self._supplier
        match message := letter.message:
            case Delta() | Encoded() | Failed() if stay := self._stays.get(letter.stay):
                if is_last(message, encode_only=stay.encode_only):
                    self._end_stay(letter.cast, stay.id)
                self.remotes[letter.cast].replica.letters_from += 1
                self.remotes[letter.cast].stall.deliver(replace(message, id=stay.id))
            case Sighting() if stay := self._stays.get(letter.stay):
                self.remotes[letter.cast].stall.deliver(replace(message, id=stay.id))
            case Roster() | Load() | Tallies():
                self.remotes[letter.cast].stall.deliver(message)
            case Offer() if message.plan.served_name != self.node.model:
                self.line.fault = f"it serves {message.plan.served_name}, and not {self.node.model}"
            case Offer():
                submit = partial(self._submit, letter.cast)
                replica = Replica(self.node.number + letter.cast, message.plan, submit, gateways=self._audience)
                self.remotes[letter.cast] = Remote(replica, self._welcome(replica))
            case Drain():
                self.remotes[letter.cast].stall.shun()
            case Audience():
                self._audience = message.fronts
                for remote in self.remotes.values():
                    remote.replica.gateways = message.fronts
            case Lack():
                self._supplier.ask(message.digest)
        return isinstance(message, Roster)

    def _end_stay(self, cast: int, request_id: str) -> int:
        assert self._supplier
        number, needed = self._numbers.pop((cast, request_id)), self._supplier.needed
        for digest in self._stays.pop(number).needs:
            needed[digest] -= 1
            if not needed[digest]:
                del needed[digest]
        return number
