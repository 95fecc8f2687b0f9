"""From an actor's worker threads to its own core."""

from greenroom.messages.base import Message


class Prepared(Message, frozen=True):
    """The work that was started under this ticket is done."""

    id: str
    ticket: int
    slow: bool = False


class Slow(Message, frozen=True):
    """Work that the core did itself for this request took long enough to hold up the others."""

    id: str
