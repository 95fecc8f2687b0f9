"""A prompt's pages, on their way from a replica that prefills to one that decodes.

Each KV manager has a ferry, which is its end of the transport. The borrower's core orders a Fetch, and the lender's
core hears of that as a Borrow.
"""

from greenroom.messages.base import Message, Value


class Moored(Message, frozen=True):
    """A lender's ferry to its KV manager, and on to each gateway: this is where to ask for my pages."""

    address: str


class Source(Value, frozen=True):
    """Where a request's pages have just been computed."""

    address: str
    request_id: str  # As it was known there.


class Ask(Value, frozen=True):
    """What one replica wants of another: these pages, as far as the first that it lacks, or only which it has."""

    keys: tuple[bytes, ...]
    seeks_for: str = ""  # If it only asks which: the Source's request.


class Question(Value, frozen=True):
    """An Ask as it goes from ferry to ferry."""

    identity: bytes  # Of all that a page's bytes depend on, other than its key.
    ask: Ask


class Manifest(Value, frozen=True):
    """What comes back, with any pages."""

    found: tuple[bytes, ...] = ()
    checksums: tuple[bytes, ...] = ()  # Of the identity, the key and the bytes of each page that comes.
    refusal: str = ""


class Fetch(Message, frozen=True):
    """KV manager to its ferry: put this to the lender at this address, and fill these frames with what it sends."""

    ticket: int
    address: str
    ask: Ask
    frames: tuple[int, ...] = ()


class Fetched(Message, frozen=True):
    """The ferry to KV manager, once for each Fetch and within a bounded time. It is done with the frames."""

    ticket: int
    found: tuple[bytes, ...] = ()
    failed: bool = False


class Borrow(Message, frozen=True):
    """A lender's ferry to its KV manager: another replica asks this. A Returned follows."""

    ticket: int
    ask: Ask


class Lent(Message, frozen=True):
    """KV manager to its ferry, in answer to a Borrow. Nothing writes to these frames until the Returned."""

    ticket: int
    found: tuple[bytes, ...]
    frames: tuple[int, ...] = ()


class Returned(Message, frozen=True):
    """A lender's ferry to its KV manager: that borrower is done, or has been given up on."""

    ticket: int
