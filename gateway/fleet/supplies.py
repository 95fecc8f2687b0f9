"""Which media and adapters cross a session, and when. Files are read and written elsewhere."""

from collections import Counter, deque
from collections.abc import Callable, Generator
from typing import Protocol

from greenroom.gateway.fleet.line import Line
from greenroom.messages.prompts import media_of
from greenroom.messages.requests import Handover, Request
from greenroom.messages.sessions import Letter, Portion, Supplied

Read = Callable[[str], Generator[Portion, None, None]]  # A content's files, by its digest.

MOST_AT_ONCE = 4  # They take turns, so that no image waits for all of an adapter.
MEDIUM_BEATS = 2  # For the same request, once it is tokenized, or for a recording's next window.
ADAPTER_BEATS = 600
_MOST_IDLE = 64


class Delivery(Protocol):
    """A content on its way into a node's store."""

    def write(self, portion: Portion) -> None: ...

    def keep(self, done: Callable[[str | None], None]) -> None:
        """Calls `done` later, with why it failed, or else while the content can be held."""

    def discard(self) -> None: ...


class Shelves(Protocol):
    """A node's store."""

    def hold(self, digest: str) -> bool:
        """False if it doesn't have that content."""

    def release(self, digest: str) -> None: ...

    def receive(self, digest: str) -> Delivery: ...


def needs_of(message: Request | Handover) -> dict[str, int]:
    """The contents that it names, each with the heartbeats for which it is worth keeping afterwards."""
    request, runs = (message.request, bool(message.job)) if isinstance(message, Handover) else (message, True)
    needs = {medium.digest: MEDIUM_BEATS for medium in media_of(request.prompt)}
    if runs and request.settings and request.settings.adapter:
        needs[request.settings.adapter.digest] = ADAPTER_BEATS
    return needs


class Supplier:
    """A front's part. It sends only what the session's open requests name, and only while nothing else waits."""

    def __init__(self, line: Line, read: Read) -> None:
        self.needed: Counter[str] = Counter()
        self._line = line
        self._read = read
        self._asked: deque[str] = deque()
        self._sending: deque[tuple[str, Generator[Portion, None, None]]] = deque()

    def ask(self, digest: str) -> None:
        self._asked.append(digest)

    def send(self) -> None:
        while (self._asked or self._sending) and not self._line.congested:
            if self._asked and len(self._sending) < MOST_AT_ONCE:
                digest = self._asked.popleft()
                portions = self._read(digest)
            else:
                digest, portions = self._sending.popleft()
            if self.needed[digest] and (portion := next(portions, None)):
                self._sending.append((digest, portions))
                self._line.post([Letter(portion)])
            else:
                portions.close()
                self._line.post([Letter(Supplied(digest))])

    def close(self) -> None:
        for _, portions in self._sending:
            portions.close()


class Pantry:
    """A node's part. It holds what open requests need, and for a while what they last did."""

    def __init__(self, shelves: Shelves) -> None:
        self.shelves = shelves
        self._users: Counter[str] = Counter()
        self._idle: dict[str, int] = {}  # With the heartbeats that each has left. Oldest first.

    def take(self, digest: str) -> bool:
        """If this is true, `give_back` must follow."""
        if found := digest in self._users or self._idle.pop(digest, None) is not None or self.shelves.hold(digest):
            self._users[digest] += 1
        return found

    def give_back(self, digest: str, beats: int) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            self._idle[digest] = beats
        if len(self._idle) > _MOST_IDLE:
            self._release(min(self._idle, key=self._idle.__getitem__))

    def beat(self) -> None:
        self._idle = {digest: beats - 1 for digest, beats in self._idle.items()}
        for digest in [digest for digest, beats in self._idle.items() if not beats]:
            self._release(digest)

    def _release(self, digest: str) -> None:
        del self._idle[digest]
        self.shelves.release(digest)
