"""Who is admitted next: tenants by how little they have had, and each tenant's by rank, warmth and age."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

import msgspec

from greenroom.actors.scheduler.track import Stage, Track
from greenroom.actors.scheduler.watches import Watches
from greenroom.messages.model import PAGE_TOKENS

MOST_OVERTAKINGS = 16  # After so many admissions by rank, a tenant's oldest sequence goes next. So none starves.
MOST_PASSES = 8  # After warmer sequences have passed the first in line so often, it goes next.

_by_rank = attrgetter("rank", "sequence.arrived_ns")


class Line(msgspec.Struct):
    """One tenant's, for as long as it has a sequence that waits or runs."""

    served_tokens: int
    waiting: list[Track] = []
    sequences: int = 0
    overtakings: int = 0
    warmths: dict[str, int] = {}  # Of those that wait, where it isn't 0.
    warm: list[tuple[float, int, int, str]] = []  # The same, by rank, warmth and age.
    passes: int = 0

    def head(self) -> Track:
        first = self.waiting[0]
        if not self.warm or self.passes >= MOST_PASSES or self.warm[0][0] != first.rank:
            return first
        rank, _, arrived_ns, track_id = self.warm[0]
        return self.waiting[self._index(rank, arrived_ns, track_id)]

    def add(self, track: Track) -> None:
        insort(self.waiting, track, key=_by_rank)

    def remove(self, track: Track) -> None:
        self.set_warmth(track, 0)
        del self.waiting[self._index(track.rank, track.sequence.arrived_ns, track.id)]

    def set_warmth(self, track: Track, warmth: int) -> None:
        if before := self.warmths.pop(track.id, 0):
            del self.warm[bisect_left(self.warm, (track.rank, -before, track.sequence.arrived_ns, track.id))]
        if warmth:
            self.warmths[track.id] = warmth
            insort(self.warm, (track.rank, -warmth, track.sequence.arrived_ns, track.id))

    def _index(self, rank: float, arrived_ns: int, track_id: str) -> int:
        first = bisect_left(self.waiting, (rank, arrived_ns), key=_by_rank)
        return next(index for index in range(first, len(self.waiting)) if self.waiting[index].id == track_id)


class Queue(msgspec.Struct):
    # Those that have run before, or whose verdict can't wait. They go ahead of every line.
    returning: list[Track] = []
    lines: dict[str, Line] = {}
    watches: Watches = msgspec.field(default_factory=Watches)  # Of those in the lines.

    def tracks(self) -> Iterator[Track]:
        yield from self.returning
        for line in self.lines.values():
            yield from line.waiting

    def enter(self, track: Track) -> None:
        if track.sequence.tenant not in self.lines:  # It starts level with the others: idle time earns no credit.
            least_tokens = min((line.served_tokens for line in self.lines.values()), default=0)
            self.lines[track.sequence.tenant] = Line(least_tokens)
        self._line(track).sequences += 1
        if track.solo or track.produced:
            self.put_back(track)
        else:
            self._line(track).add(track)
            self.watches.add(track.id)

    def put_back(self, track: Track) -> None:
        insort(self.returning, track, key=attrgetter("seniority"))

    def head(self) -> Track | None:
        if self.returning:
            return self.returning[0]
        return min((line.head() for line in self.lines.values() if line.waiting), key=self.turn, default=None)

    def admit(self, track: Track) -> None:
        """Take the head."""
        if self.returning:
            del self.returning[0]
            return
        line = self._line(track)
        line.passes = 0 if track is line.waiting[0] else line.passes + 1
        line.remove(track)
        self.watches.drop(track.id, matched=True)
        line.served_tokens += PAGE_TOKENS  # So that seats that fall free together go round the tenants.
        line.overtakings = line.overtakings + 1 if line.waiting and line.waiting[-1].rank > track.rank else 0
        if line.overtakings == MOST_OVERTAKINGS:
            oldest = min(line.waiting, key=attrgetter("sequence.arrived_ns"))
            line.remove(oldest)
            oldest.rank, line.overtakings = -math.inf, 0
            line.add(oldest)

    def warm(self, track: Track, warmth: int) -> None:
        if track.id in self.watches.sent:  # Or the news has crossed its admission.
            self._line(track).set_warmth(track, warmth)

    def watch_anew(self) -> None:
        """The KV manager has forgotten the watches."""
        self.watches = Watches({track.id: None for line in self.lines.values() for track in line.waiting})
        for line in self.lines.values():
            line.warmths, line.warm = {}, []

    def charge(self, track: Track, tokens: int) -> None:
        self._line(track).served_tokens += tokens

    def turn(self, track: Track) -> tuple[int, float]:
        """Lowest first."""
        return self._line(track).served_tokens, track.rank

    def leave(self, track: Track) -> None:
        """The sequence has ended, whether it waited or ran."""
        line = self._line(track)
        if track.stage is Stage.WAITING:
            (self.returning if track in self.returning else line).remove(track)
            self.watches.drop(track.id, matched=False)
        line.sequences -= 1
        if not line.sequences:
            del self.lines[track.sequence.tenant]

    def _line(self, track: Track) -> Line:
        return self.lines[track.sequence.tenant]
