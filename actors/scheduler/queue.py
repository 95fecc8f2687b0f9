"""Who is admitted next: tenants by how little they have had, and each tenant's sequences by rank."""

import math
from bisect import insort
from collections.abc import Iterator
from operator import attrgetter

import msgspec

from greenroom.actors.scheduler.track import Stage, Track
from greenroom.messages.model import PAGE_TOKENS

MOST_OVERTAKINGS = 16  # After so many admissions by rank, a tenant's oldest sequence goes next. So none starves.

_by_rank = attrgetter("rank", "sequence.arrived_ns")


class Line(msgspec.Struct):
    """One tenant's, for as long as it has a sequence that waits or runs."""

    served_tokens: int
    waiting: list[Track] = []
    sequences: int = 0
    overtakings: int = 0


class Queue(msgspec.Struct):
    # Those that have run before, or whose verdict can't wait. They go ahead of every line.
    returning: list[Track] = []
    lines: dict[str, Line] = {}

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
            insort(self._line(track).waiting, track, key=_by_rank)

    def put_back(self, track: Track) -> None:
        insort(self.returning, track, key=attrgetter("seniority"))

    def head(self) -> Track | None:
        if self.returning:
            return self.returning[0]
        return min((line.waiting[0] for line in self.lines.values() if line.waiting), key=self.turn, default=None)

    def admit(self, track: Track) -> None:
        """Take the head."""
        if self.returning:
            del self.returning[0]
            return
        line = self._line(track)
        del line.waiting[0]
        line.served_tokens += PAGE_TOKENS  # So that seats that fall free together go round the tenants.
        line.overtakings = line.overtakings + 1 if line.waiting and line.waiting[-1].rank > track.rank else 0
        if line.overtakings == MOST_OVERTAKINGS:
            oldest = min(line.waiting, key=attrgetter("sequence.arrived_ns"))
            line.waiting.remove(oldest)
            line.waiting.insert(0, oldest)
            oldest.rank, line.overtakings = -math.inf, 0

    def charge(self, track: Track, tokens: int) -> None:
        self._line(track).served_tokens += tokens

    def turn(self, track: Track) -> tuple[int, float]:
        """Lowest first."""
        return self._line(track).served_tokens, track.rank

    def leave(self, track: Track) -> None:
        """The sequence has ended, whether it waited or ran."""
        line = self._line(track)
        if track.stage is Stage.WAITING:
            (self.returning if track in self.returning else line.waiting).remove(track)
        line.sequences -= 1
        if not line.sequences:
            del self.lines[track.sequence.tenant]

    def _line(self, track: Track) -> Line:
        return self.lines[track.sequence.tenant]
