"""Between the KV manager and whatever moves its pages: its own threads, or the executor.

A frame is a page's or a slot's place in host memory. Every order is answered once, under its ticket.
"""

from typing import Literal

from greenroom.messages.base import Message, Value
from greenroom.messages.model import Pool

TierName = Literal["device", "host", "disk", "peer"]
ReplicaRole = Literal["prefill", "decode"]


class Tiering(Value, frozen=True):
    """The sizes of the tiers below the device."""

    frames: tuple[int, int] = (0, 0)  # For each pool, as is the next.
    batches: tuple[int, int] = (0, 0)  # The most that one order moves.
    host: bool = False  # Pages stay in their frames. Otherwise they only pass through, to and from the disk.
    disk_bytes: int = 0
    role: ReplicaRole | None = None  # A replica that prefills lends from its frames, and one that decodes borrows.

    def __bool__(self) -> bool:
        return any(self.frames)

    @property
    def saves(self) -> bool:
        """Whether pages are written through."""
        return self.host or bool(self.disk_bytes)


class Copy(Message, frozen=True):
    """KV manager to a mover: copy these pages to these frames, or back.

    With no pages it goes to the executor as a fence. The answer shows that it has outlived all earlier steps.
    """

    ticket: int
    pool: Pool = Pool.PAGES
    pages: tuple[int, ...] = ()
    frames: tuple[int, ...] = ()
    to_device: bool = False


class Copied(Message, frozen=True):
    """A mover to KV manager: I am done with those pages and frames."""

    ticket: int
    failed: bool = False


class Label(Value, frozen=True, array_like=True):
    """A page's place in the prefix tree."""

    key: bytes
    parent: bytes | None
    keep_s: int = 0  # A client has asked for it to be kept so long.


class Seek(Message, frozen=True):
    """KV manager to its disk threads: which of these are there?"""

    ticket: int
    keys: tuple[bytes, ...]


class Read(Message, frozen=True):
    """KV manager to its disk threads: fill these frames, as far as the first page that is missing or damaged."""

    ticket: int
    pool: Pool
    keys: tuple[bytes, ...]
    frames: tuple[int, ...]


class Write(Message, frozen=True):
    """KV manager to its disk threads: delete the spoiled, write these frames, and seek and refresh the used."""

    ticket: int
    pool: Pool
    labels: tuple[Label, ...]
    frames: tuple[int, ...]
    used: tuple[Label, ...] = ()
    spoiled: tuple[bytes, ...] = ()


class Filed(Message, frozen=True):
    """The disk threads to KV manager, in answer to a Seek, a Read or a Write."""

    ticket: int
    found: tuple[bytes, ...] = ()  # Of the keys that were sought, read or used.
    written: int = 0  # Pages that weren't there before.
    used_bytes: int = 0
    faults: int = 0  # So far.


class Overdue(Message, frozen=True):
    """The disk threads to KV manager: this Seek or Read is taking too long to wait for. Its answer may still come."""

    ticket: int


class Tally(Value, frozen=True):
    tier: TierName
    capacity_bytes: int
    used_bytes: int
    written_bytes: int = 0
    read_bytes: int = 0
    faults: int = 0


class Tallies(Message, frozen=True):
    """KV manager to gateway, and on to `/metrics`, in answer to a Census."""

    tiers: tuple[Tally, ...] = ()
