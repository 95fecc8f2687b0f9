"""Pages past a stream's next token, so that the executor can take it further than one token in a step."""

from msgspec.structs import replace

from greenroom.actors.scheduler.allocator import Allocator
from greenroom.actors.scheduler.track import Track
from greenroom.messages.model import PAGE_TOKENS, pages_for
from greenroom.messages.steps import Run


def add_headroom(runs: dict[Track, Run], running: list[Track], allocator: Allocator, ahead_tokens: int) -> None:
    """Only from pages that nobody is about to need, so that it delays and preempts no one."""
    short = [
        track
        for track in runs
        if track.planned + ahead_tokens > len(track.tables[0]) * PAGE_TOKENS and track.pages_due and track.gap == 1
    ]
    spare = allocator.spare_entries(running, pages_for(ahead_tokens)) if short else 0
    for track in short:
        entries = min(spare, pages_for(min(track.planned + ahead_tokens, track.limit)) - track.pages)
        if added := allocator.grow(track, entries):
            run = runs[track]
            earlier = run.new_pages or ((),) * len(added)
            runs[track] = replace(run, new_pages=tuple(old + new for old, new in zip(earlier, added, strict=True)))
            spare -= entries
