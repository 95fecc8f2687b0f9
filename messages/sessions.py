"""Between a front, which serves HTTP and has no cast, and a node, which has a cast and serves no HTTP.

Packets cross the network, and any of them may be lost. A session's frames carry letters, which arrive once and in
order for as long as the session lasts.
"""

from msgspec import Struct

from greenroom.messages.base import Message, Value
from greenroom.messages.cast import Drain, Roster
from greenroom.messages.control import Bill
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Cancel, Census, Delta, Encoded, Failed, Handover, Load, Request
from greenroom.messages.sightings import Sighting
from greenroom.messages.tiers import Tallies


class Node(Value, frozen=True):
    model: str
    number: int  # That of its first replica. Any others follow on.
    address: str


class Nodes(Message, frozen=True):
    """A front's supervisor to its gateways, on each change: keep a session with each of these."""

    nodes: tuple[Node, ...] = ()


class Reach(Message, frozen=True):
    """A front's gateway to its supervisor, on each change: how the models are, going by its sessions."""

    bill: Bill = Bill()
    plans: tuple[Plan, ...] = ()  # One for each model that has been reached, without its linears.
    problem: str | None = None  # Why one of the nodes hasn't been.


class Dial(Struct, frozen=True, tag=1, array_like=True):
    """Front to node, until it is answered. Every message version keeps this and Rebuff as they are."""

    call: int
    message_version: int


class Rebuff(Struct, frozen=True, tag=2, array_like=True):
    """Node to front, in answer to a Dial."""

    call: int
    reason: str


class Accept(Struct, frozen=True, tag=3, array_like=True):
    """Node to front, in answer to a Dial. No session ever has the number of another, even for a Dial that is late."""

    call: int
    session: int


class Hangup(Struct, frozen=True, tag=4, array_like=True):
    """Either way: this session is over, or isn't known. Nothing more is said of its requests."""

    session: int


class Frame(Struct, frozen=True, tag=0, array_like=True):
    """Either way: a part of a session's letters. With no data it is a heartbeat, and repeats the last number."""

    session: int
    number: int
    received: int  # Every frame up to this number has come from the other end.
    data: bytes = b""
    more: bool = False  # The letters go on in the next frame.
    missing: bool = False  # Send those after `received` again.


class Offer(Message, frozen=True):
    """Node to front, once for each cast and ahead of its first Roster."""

    plan: Plan


class Audience(Message, frozen=True):
    """Node to front, within a heartbeat of a change: so many fronts have a session here."""

    fronts: int


class Lack(Message, frozen=True):
    """Node to front: requests of yours wait for this medium or adapter."""

    digest: str


class Portion(Message, frozen=True):
    """Front to node, in answer to a Lack: the next bytes of one of a content's files."""

    digest: str
    name: str
    data: bytes


class Supplied(Message, frozen=True):
    """Front to node, once for each Lack: no more Portions follow. They may be too few, if its requests have ended."""

    digest: str


ToNode = Request | Handover | Cancel | Census | Portion | Supplied
ToFront = Offer | Roster | Drain | Audience | Encoded | Delta | Failed | Load | Tallies | Lack | Sighting


class Letter(Struct, frozen=True, array_like=True):
    message: ToNode | ToFront
    cast: int = 0  # Among the node's own.
    stay: int = 0  # Stands for a request's id. One that comes again has a new number, so late news isn't taken for it.


Packet = Dial | Rebuff | Accept | Hangup | Frame
