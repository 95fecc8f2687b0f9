"""What the web page shows of the actors, and how it kills one. No request is in it."""

from msgspec import field

from greenroom.messages.base import Message, Value
from greenroom.messages.tiers import ReplicaRole

REPLICA = "replica"  # The one figure that stands for all the actors of a cast on another machine.


class Glance(Message, frozen=True):
    """Gateway to supervisor, once a second for each open page: who is on stage?"""

    gateway_pid: int


class Figure(Value, frozen=True):
    """A process that is on stage."""

    actor: str
    pid: int | None
    restarts: int
    rank: int | None = None  # Only if its cast has several executors.
    sent: dict[str, int] = field(default_factory=dict)  # Messages since it started, by receiver.


class Lineup(Value, frozen=True):
    """One cast, and the gateway's ledger for it. An actor is missing for the moment that it takes to replace it."""

    model: str
    replica: int
    state: str
    figures: tuple[Figure, ...]
    role: ReplicaRole | None = None
    node: str | None = None  # Its machine, if it is on Ray.
    problem: str | None = None


class Scene(Message, frozen=True):
    """Supervisor to gateway, in answer to a Glance."""

    gateway: Figure
    casts: tuple[Lineup, ...]


class Kill(Message, frozen=True):
    """Gateway to supervisor, with --allow-chaos: send SIGKILL to this process, if it is still on stage."""

    pid: int
