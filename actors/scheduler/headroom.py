"""Pages past a stream's next token, so that the executor can take it further than one token in a step."""

from msgspec.structs import replace

from greenroom.actors.scheduler.allocator import Allocator
from greenroom.actors.scheduler.state import SchedulerState
from greenroom.actors.scheduler.track import Track
from greenroom.messages.model import PAGE_TOKENS, pages_for
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Run

_STREAM_RUNS = 2  # The most that one stream has in flight, however many stages there are.


class Headroom:
    def __init__(self, plan: Plan, state: SchedulerState, allocator: Allocator) -> None:
        self._seats = plan.step_sequences
        self._state = state
        self._allocator = allocator
        # Each run in flight may gain a whole draft, and must leave room for the token after it.
        self._tokens = plan.draft_tokens and _STREAM_RUNS * plan.draft_tokens + 1

    def add_to(self, runs: dict[Track, Run]) -> None:
        if not (ahead_tokens := self._tokens):
            return
        short = [
            track
            for track in runs
            if track.planned + ahead_tokens > len(track.tables[0]) * PAGE_TOKENS and track.pages_due and track.gap == 1
        ]
        spare = self._spare_entries() if short else 0
        for track in short:
            entries = min(spare, pages_for(min(track.planned + ahead_tokens, track.limit)) - track.pages)
            if added := self._allocator.grow(track, entries):
                run = runs[track]
                earlier = run.new_pages or ((),) * len(added)
                runs[track] = replace(run, new_pages=tuple(old + new for old, new in zip(earlier, added, strict=True)))
                spare -= entries

    def _spare_entries(self) -> int:
        """Only pages that nobody is about to need, so that drafts delay and preempt no one."""
        running = self._state.running
        if len(running) < self._seats and self._state.queue.head():  # With a seat free, it waits for pages.
            return 0
        return self._allocator.spare_entries(running, pages_for(self._tokens))
