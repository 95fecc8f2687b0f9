"""What rank 0 tells the other ranks of its cast, which have no core. They run the same code, so this has no version."""

from collections.abc import Sequence
from enum import IntEnum

import msgspec

from greenroom.kernels.device import Picks
from greenroom.kernels.step import Chunk
from greenroom.messages.base import Message
from greenroom.messages.layout import Rank
from greenroom.messages.tiers import Copy


class Channel(IntEnum):
    """Each has one thread that reads it, at either end."""

    STEPS = 0  # Orders one way, and the last stage's picks the other.
    ANSWERS = 1
    ADAPTERS = 2


class Launch(Message, frozen=True):
    """Run this pass, which rank 0 has checked."""

    chunks: Sequence[Chunk]

    def reporters(self, last_stage: Sequence[Rank]) -> Sequence[Rank]:
        """Whose picks show that all the pass's KV is written, as it must be before the scheduler counts on it.

        The slices gather a chunk's sampled rows after writing its KV. If it has none, one may finish before another.
        """
        return last_stage[:1] if all(chunk.sampled_rows for chunk in self.chunks) else last_stage


class Await(Message, frozen=True):
    """Rank 0 waits for so many passes from the first, on devices that overlap them. A fault shows only in a wait."""

    passes: int


class Encode(Message, frozen=True):
    """For the first stage: encode these chunks' media, and answer. Their pass follows only if all could."""

    chunks: Sequence[Chunk]


class ReadAdapter(Message, frozen=True):
    """Pack your share of this adapter beside the steps, and answer. Forget any earlier one that isn't `kept`."""

    ticket: int
    folder: str
    kept: tuple[int, ...]


class PlaceAdapter(Message, frozen=True):
    """Put the adapter that was read under this ticket in its slot, and answer."""

    slot: int
    ticket: int


Order = Launch | Await | Encode | ReadAdapter | PlaceAdapter | Copy

encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_picks = msgspec.msgpack.Decoder(Picks).decode
decode_answer = msgspec.msgpack.Decoder(str | None).decode  # Why the order failed, if it did.
