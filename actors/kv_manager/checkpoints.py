"""Which checkpoints of recurrent state are worth a slot. A depth is a count of pages from a sequence's start.

A sequence leaves a checkpoint wherever a run ends at a page boundary. Most are only for its own recovery, and are
forgotten once it has two newer ones. Those at its stops and waypoints last until they are evicted.
"""

from collections import OrderedDict
from collections.abc import Iterable

import msgspec

from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.pages import Mark

# A chat's next turn may lack the last tokens of this prompt, such as an opening <think>.
PREFACE_TOKENS = 6
# A long sequence keeps a few on its way: for a prompt that shares only a part of it, and for itself if it is
# preempted and its last pages are evicted. They are a share of its length apart.
_WAYPOINT_SHARE = 0.25
_LEAST_WAYPOINT_PAGES = 16
# The newest may lie past the last token that the gateway has, or past a stop string.
_RECENT = 2
_MOST_SEEN_PAGES = 1 << 16


class Trail(msgspec.Struct):
    """One sequence's checkpoints."""

    stops: tuple[int, ...] = ()  # Its runs must end at these depths.
    known_pages: int = 0  # Its length when it was matched.
    last_lasting: int = 0
    recent: list[int] = []

    def lasts(self, depth: int) -> bool:
        stride = max(_LEAST_WAYPOINT_PAGES, _WAYPOINT_SHARE * max(depth, self.known_pages))
        return depth in self.stops or depth >= self.last_lasting + stride

    def add(self, depth: int) -> int | None:
        """Returns the depth of the checkpoint that the sequence no longer needs."""
        if self.lasts(depth):
            self.last_lasting = depth
        self.recent.append(depth)
        return self.recent.pop(0) if len(self.recent) > _RECENT else None


class Surveyor(msgspec.Struct):
    """Remembers recent prompts, since where one parts from another, a third is likely to."""

    seen: dict[bytes, None] = {}

    def __post_init__(self) -> None:
        self.seen = OrderedDict(self.seen)

    def plan(self, digests: list[bytes], tokens: int, depth: int, marks: Iterable[Mark] = ()) -> Trail:
        """For a sequence of so many known tokens, which starts from this depth."""
        fork = next((index for index in range(len(digests), depth, -1) if digests[index - 1] in self.seen), 0)
        ends = [(tokens - unsure) // PAGE_TOKENS for unsure in (PREFACE_TOKENS, 1)]
        marked = [min(mark.tokens // PAGE_TOKENS, len(digests)) for mark in marks]
        stops = sorted({stop for stop in (fork, *ends, *marked) if stop > depth})
        self._see(digests)
        return Trail(tuple(stops), len(digests), depth)

    def _see(self, digests: list[bytes]) -> None:
        for digest in reversed(digests):
            self.seen.pop(digest, None)
            self.seen[digest] = None
        while len(self.seen) > _MOST_SEEN_PAGES:
            del self.seen[next(iter(self.seen))]
