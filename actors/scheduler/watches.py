"""Which waiting sequences the KV manager watches. One that is admitted at once is never mentioned."""

from collections.abc import Mapping
from itertools import islice

import msgspec

from greenroom.actors.scheduler.prefixes import watch_of
from greenroom.actors.scheduler.track import Track
from greenroom.messages.pages import Unwatch, Watch

_MOST_IN_A_TURN = 8  # Each is a prompt to hash, and a crowd of them mustn't hold up a lease.


class Watches(msgspec.Struct):
    due: dict[str, None] = {}
    sent: set[str] = set()
    ended: list[str] = []

    def add(self, track_id: str) -> None:
        self.due[track_id] = None

    def drop(self, track_id: str, *, matched: bool) -> None:
        self.due.pop(track_id, None)
        if track_id in self.sent:
            self.sent.remove(track_id)
            self.ended += [] if matched else [track_id]

    def errands(self, tracks: Mapping[str, Track]) -> list[Watch | Unwatch]:
        if not (self.due or self.ended):
            return []
        errands: list[Watch | Unwatch] = [Unwatch(track_id) for track_id in self.ended]
        self.ended = []
        for track_id in list(islice(self.due, _MOST_IN_A_TURN)):
            del self.due[track_id]
            self.sent.add(track_id)
            errands.append(watch_of(tracks[track_id]))
        return errands
