"""What a KV transport does. It knows nothing of keys, and needn't be trusted: the ferry checks each page."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from greenroom.actors.runtime.mover import Frames
from greenroom.messages.control import Setup
from greenroom.messages.model import Pool

MOST_NOTE_BYTES = 64 << 20  # And of a question. Both list keys: a megabyte a cache group for a million tokens.


class Parcel(NamedTuple):
    """The answer to a question, and the frames whose pages go with it."""

    note: bytes
    frames: Sequence[tuple[Pool, int]] = ()


# Takes a question. The frames stay as they are within the block, which is cancelled if it takes too long.
Lend = Callable[[bytes], AbstractAsyncContextManager[Parcel]]


class KvTransport(ABC):
    """Its methods raise OSError, and may be cancelled at any time."""

    def __init__(self, setup: Setup, frames: Frames) -> None:
        self._setup = setup
        self._frames = frames

    @abstractmethod
    async def serve(self, moor: Callable[[str], None], lend: Lend) -> None:
        """Tells `moor` its address, and answers borrowers for ever. What one of them does troubles no other."""

    @abstractmethod
    async def fetch(self, address: str, question: bytes, into: Sequence[memoryview]) -> bytes:
        """Fills as many views as the parcel has pages, and returns its note. It writes nothing once it has ended."""
