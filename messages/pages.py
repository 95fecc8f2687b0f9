"""Between the scheduler and the KV manager, which hears only of filled and released pages."""

from greenroom.messages.base import Message, Value
from greenroom.messages.handoff import Source
from greenroom.messages.model import Pool
from greenroom.messages.steps import Pages

WARMTH_STEPS = 8
MEDIA_BIT = 1 << 63  # Set in the hash that the prefix cache has in place of a medium's tokens.


class Mark(Value, frozen=True):
    """Keep a prompt's first tokens in the cache until they have gone unused for so long."""

    tokens: int
    ttl_s: int


class Interest(Value, frozen=True):
    """Who uses a prefix, when, and what of it they want kept. It decides what is evicted and published."""

    tenant: str = ""
    priority: int = 0
    arrived_ns: int = 0  # The KV manager's only clock.
    marks: tuple[Mark, ...] = ()
    adapter: str = ""  # Its name.
    private: bool = False  # Another request with the same tokens and adapter might not find its pages.
    lender: Source | None = None


class Match(Message, frozen=True):
    """Scheduler to KV manager, when it admits a sequence: hold its longest cached prefix."""

    id: str
    admission: int
    tokens: tuple[int, ...]
    salt: str = ""  # All that shapes its KV, other than its tokens.
    interest: Interest = Interest()


class Matched(Message, frozen=True):
    """KV manager to scheduler. It comes late if another sequence is computing the next page of the same prefix."""

    id: str
    admission: int
    pages: Pages
    stops: tuple[int, ...] = ()  # A run should end after so many pages, for others to start from its state there.


class Watch(Message, frozen=True):
    """Scheduler to KV manager, of a sequence that has to wait: tell me its warmth until its Match or Unwatch."""

    id: str
    tokens: tuple[int, ...]
    salt: str = ""


class Unwatch(Message, frozen=True):
    """Scheduler to KV manager: this sequence has left the queue with no Match."""

    id: str


class Warmth(Message, frozen=True):
    """KV manager to scheduler, when it changes: how much of a watched prompt is cached. It starts at 0."""

    id: str
    steps: int  # Out of WARMTH_STEPS, rounded down.


class Commit(Message, frozen=True):
    """Scheduler to KV manager: the executor has filled this sequence's next pages with these tokens.

    With that, the sequence lets go of every entry before its group's `first_kept`.
    """

    id: str
    tokens: tuple[int, ...]
    pages: Pages


class Release(Message, frozen=True):
    """Scheduler to KV manager: this sequence is done with its matched and committed pages."""

    id: str
    spoiled: bool = False  # It failed, so its pages must not be served again.


class Want(Message, frozen=True):
    """Scheduler to KV manager: lease me this many free pages or slots. One is outstanding for each pool."""

    count: int
    pool: Pool = Pool.PAGES


class Grant(Message, frozen=True):
    """KV manager to scheduler, in answer to a Want: as many pages as could be had, perhaps none."""

    generation: int
    pages: tuple[int, ...]
    pool: Pool = Pool.PAGES


class Holding(Value, frozen=True):
    """A sequence's known tokens, and the full pages that it has matched or committed."""

    id: str
    tokens: tuple[int, ...]
    salt: str
    pages: Pages
    interest: Interest = Interest()


class Holdings(Message, frozen=True):
    """Scheduler to KV manager, when either or the generation is new: all that I hold. It voids grants and watches."""

    generation: int
    leased: tuple[tuple[int, ...], ...]  # For each pool.
    sequences: tuple[Holding, ...] = ()
