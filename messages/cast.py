"""Who is on stage, and how the cast is doing."""

from enum import StrEnum

from greenroom.messages.base import Message, Value

STARTING = "The model is starting."  # A roster's problem, until a first canary has come back.


class Actor(StrEnum):
    GATEWAY = "gateway"
    TOKENIZER = "tokenizer"
    SCHEDULER = "scheduler"
    KV_MANAGER = "kv_manager"
    EXECUTOR = "executor"
    DETOKENIZER = "detokenizer"


class Member(Value, frozen=True):
    """One incarnation of an actor."""

    actor: Actor
    epoch: int
    address: str
    restarts: int = 0


class Suspect(Value, frozen=True, array_like=True):
    """A request that an actor is working on, and the token positions concerned, both ends included."""

    id: str
    first: int = 0
    last: int = 0


class Crash(Value, frozen=True):
    actor: Actor
    suspects: tuple[Suspect, ...]
    from_outside: bool = False  # It was sent a signal to stop. That is an operator's doing, or else lack of memory.


class Cue(Message, frozen=True):
    """Supervisor to a process that is ready: you are on, as this epoch. A Roster follows."""

    epoch: int


class Roster(Message, frozen=True):
    """Supervisor to every member, whenever the cast or its health changes."""

    version: int = 0
    members: tuple[Member, ...] = ()  # One of each actor, and any gateways that still drain. Oldest first.
    generation: int = 0  # Raised when the KV cache can no longer be trusted.
    crashes: tuple[Crash, ...] = ()  # Those since the last roster.
    problem: str | None = None  # Why requests can't be served.
    stalled: bool = False  # An actor has gone with its understudy, or again and again. Requests may wait seconds.

    def epochs(self, actor: Actor) -> list[int]:
        return [member.epoch for member in self.members if member.actor is actor]

    def replaced(self, before: "Roster", *actors: Actor) -> bool:
        return any(self.epochs(actor) != before.epochs(actor) for actor in actors)


class Progress(Message, frozen=True):
    """Gateway to supervisor: a stream has advanced since the last change of cast."""


class Verdict(Message, frozen=True):
    """Gateway to supervisor: a canary that set out under this roster version has been through every actor."""

    roster: int
    error: str | None = None


class Drain(Message, frozen=True):
    """Supervisor to gateway, or to one of its ledgers if that cast is to be unloaded: finish what is open, then go."""

    grace_s: float | None = None  # None when another gateway takes over, so that there is no hurry.
