"""From an actor's worker threads to its own core."""

from greenroom.messages.base import Message, Value


class Prepared(Message, frozen=True):
    """The work that was started under this ticket is done."""

    id: str
    ticket: int
    slow: bool = False


class Slow(Message, frozen=True):
    """Work that the core did itself for this request took long enough to hold up the others."""

    id: str


class Landed(Message, frozen=True):
    """The step that the executor launched under this ticket has left the last stage."""

    ticket: int


class Lap(Value, frozen=True):
    """One step that only decoded."""

    streams: int
    drafted: int = 0  # Tokens that it verified, for all of them.
    stalled: bool = False  # It was launched only once the step before had finished, on a device that could overlap.
    passes: int = 0  # Of the drafter.
    drafting_us: int = 0
    rest_us: int = 1


class Timed(Message, frozen=True):
    """How long the executor's latest steps took."""

    laps: tuple[Lap, ...]
