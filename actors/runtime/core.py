"""The base of every actor's logic: messages go in, addressed messages come out."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import msgspec

from greenroom.actors.runtime.board import Board
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Cue, Drain, Roster, Suspect
from greenroom.messages.control import Bill, Demand, Setup, Snapshot
from greenroom.messages.plan import Plan
from greenroom.messages.sessions import Nodes, Reach
from greenroom.messages.wire import MESSAGE_VERSION, CoreMessage, encode

State = TypeVar("State", bound=msgspec.Struct)


class StartError(Exception):
    """The server, or one actor, can't start. The message is one line that names the cause."""


def first_error(error: BaseException) -> BaseException:
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class Outside(StrEnum):
    """Receivers that aren't actors."""

    CLIENT = "client"
    PORTER = "porter"  # The KV manager's threads.
    SUPERVISOR = "supervisor"


class Send(NamedTuple):
    to: Actor | Outside
    message: CoreMessage
    epoch: int = 0  # 0 is whoever plays that actor now. Only gateways, of which some may be draining, need more.


class Submit(Protocol):
    """Hands messages from clients to a core, as one turn."""

    def __call__(self, *messages: CoreMessage) -> None: ...


class Front(Protocol):
    """The I/O that a core has with clients, or with its own threads. Its shell ends when `run` returns."""

    async def run(self) -> None: ...

    def deliver(self, message: CoreMessage) -> None: ...


class SharedFront(Protocol):
    """The I/O that a gateway has with clients, on behalf of all its ledgers. The process ends when `run` returns."""

    async def run(self) -> None: ...

    def hear(self, news: Bill | Drain | Nodes) -> None: ...

    def welcome(self, setup: Setup, plan: Plan, submit: Submit) -> Front:
        """Makes the front of the ledger of one cast."""


class Core(ABC, Generic[State]):
    """A core has no socket, clock or randomness, and keeps all that changes in `state`.

    So the same messages always give the same outputs, in a process, in the simulator or in a replay.
    """

    actor: ClassVar[Actor]
    message_version: ClassVar[int] = MESSAGE_VERSION
    envelopes_at_once: ClassVar[int] = 1  # How many of a backlog it opens before its process does anything else.

    def __init__(self, plan: Plan, board: Board, state: State) -> None:
        self.plan = plan
        self.board = board
        self.state = state
        self.epoch = 0
        self.roster = Roster()
        self._outbox: list[Send] = []

    @classmethod
    def preload(cls, setup: Setup) -> None:
        """Do the slow part of starting, once, in the understudy that each incarnation is forked from."""

    @classmethod
    @abstractmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        """Make the core of a freshly forked process."""

    @classmethod
    def build_for_replay(cls, setup: Setup, plan: Plan) -> Self:
        """Make a core that needs nothing of the server that it once ran in."""
        return cls.build(setup, plan, Board())

    @classmethod
    def shared_front(cls, setup: Setup, tell: Callable[[Demand | Reach], None]) -> SharedFront:
        """For the gateway, whose process has a core for each cast, and one of these in front of them all."""
        raise StartError(f"{setup.implementation} has no front for clients")

    def front(self, setup: Setup, submit: Submit) -> Front | None:
        return None

    def handle(self, *messages: CoreMessage) -> list[Send]:
        """One turn: take in messages that arrived together, then act on them."""
        for message in messages:
            self.board.work_on(self.suspects(message))
            if isinstance(message, Cue):
                self.epoch = message.epoch
            elif isinstance(message, Roster):
                before, self.roster = self.roster, message
                self.recast(before)
            else:
                self.receive(message)
        self.board.work_on(())
        self.settle()
        self.board.queue_depth = self.queue_depth()
        sends, self._outbox = self._outbox, []
        return sends

    def send(self, to: Actor | Outside, message: CoreMessage, epoch: int = 0) -> None:
        self._outbox.append(Send(to, message, epoch))

    @abstractmethod
    def receive(self, message: CoreMessage) -> None: ...

    def recast(self, before: Roster) -> None:
        """`roster` has changed from `before`: forget what the departed held, and send again what they lost."""

    def settle(self) -> None:
        """Act on the state that a turn's messages have left."""

    def suspects(self, message: Message) -> Sequence[Suspect]:
        request_id = getattr(message, "id", None)
        return () if request_id is None else (Suspect(request_id),)

    def queue_depth(self) -> int:
        """How many requests this actor holds."""
        return 0

    def snapshot(self) -> Snapshot:
        return Snapshot(self.epoch, self.roster, msgspec.Raw(encode(self.state)))

    def restore(self, snapshot: Snapshot) -> None:
        self.epoch, self.roster = snapshot.epoch, snapshot.roster
        self.state = msgspec.msgpack.decode(snapshot.state, type=type(self.state))
        self.restored()

    def restored(self) -> None:
        """Rebuild whatever is derived from `state`."""


def import_core(actor: Actor, implementation: str) -> type[Core[Any]]:
    """Find the class that `package.module:Name` names."""
    try:
        found = pkgutil.resolve_name(implementation)
    except Exception as error:
        raise StartError(f"can't import {implementation}: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Core) and getattr(found, "actor", None) is actor):
        raise StartError(f"{implementation} is not a subclass of the {actor}'s class")
    return found
