"""Which adapters the executor holds, and who waits for one.

A sequence with an adapter waits in a lobby, ahead of the queue, until its adapter has a slot. So the queue holds only
sequences that can run, and the base model's never wait behind one that can't.
"""

from collections.abc import Iterator
from enum import StrEnum
from itertools import takewhile
from operator import attrgetter

import msgspec

from greenroom.actors.scheduler.queue import Queue
from greenroom.actors.scheduler.track import Track
from greenroom.messages.adapters import Place

_LOADS_AT_ONCE = 2  # More would slow the steps, and leave no thread backstage for grammars.


class Contents(StrEnum):
    ABSENT = "absent"
    LOADING = "loading"  # A Place is outstanding, so the slot can't be given to another adapter.
    RESIDENT = "resident"


class Slot(msgspec.Struct):
    digest: str = ""
    contents: Contents = Contents.ABSENT
    closed: bool = False  # Another adapter waits, so newcomers for this one wait too.
    idle_since: int = 0


class ResidencyState(msgspec.Struct):
    slots: list[Slot] = []
    lobby: dict[str, list[Track]] = {}  # By digest, in the order in which the adapters get their turns.
    departures: int = 0


class Residency:
    def __init__(self, state: ResidencyState, queue: Queue, running: list[Track], seats: int) -> None:
        self._state = state
        self._queue = queue
        self._seats = seats
        self._users: list[set[Track]] = [set() for _ in state.slots]  # Those that are queued or running.
        for track in (*running, *queue.tracks()):
            if track.digest:
                self._users[track.slot].add(track)

    def in_lobby(self) -> Iterator[Track]:
        for tracks in self._state.lobby.values():
            yield from tracks

    def users(self, slot: int) -> list[Track]:
        return sorted(self._users[slot], key=_arrival)

    def can_run(self, track: Track) -> bool:
        return not track.digest or self._state.slots[track.slot].contents is Contents.RESIDENT

    def enter(self, track: Track) -> None:
        if track.digest:
            waiting = self._state.lobby.setdefault(track.digest, [])
            waiting.insert(0 if _is_urgent(track) else len(waiting), track)
        else:
            self._queue.enter(track)

    def leave(self, track: Track) -> None:
        state = self._state
        if not track.digest:
            self._queue.leave(track)
        elif track in self._users[track.slot]:
            self._queue.leave(track)
            self._users[track.slot].remove(track)
            state.departures += 1
            state.slots[track.slot].idle_since = state.departures
        else:
            state.lobby[track.digest].remove(track)
            if not state.lobby[track.digest]:
                del state.lobby[track.digest]

    def placed(self, slot: int, *, loaded: bool) -> None:
        self._state.slots[slot].contents = Contents.RESIDENT if loaded else Contents.ABSENT

    def lose_all(self) -> None:
        """A new executor holds none. Each sequence keeps its slot and its seat while they are loaded again."""
        for slot in self._state.slots:
            slot.contents = Contents.ABSENT

    def arrange(self) -> Iterator[Place]:
        """Let into the queue whoever can have a slot, and say what the executor must load."""
        if self._state.lobby:
            self._hand_out_slots()
        slots = self._state.slots
        if due := [n for n, slot in enumerate(slots) if slot.contents is Contents.ABSENT and self._users[n]]:
            room = _LOADS_AT_ONCE - sum(slot.contents is Contents.LOADING for slot in slots)
            for track in sorted((min(self._users[number], key=_arrival) for number in due), key=_arrival)[:room]:
                slots[track.slot].contents = Contents.LOADING
                yield Place(track.id, track.slot, track.digest)

    def _hand_out_slots(self) -> None:
        lobby, slots = self._state.lobby, self._state.slots
        homes = {slot.digest: number for number, slot in enumerate(slots)}
        # Streams that were under way before a restart go first.
        homeless = sorted((key for key in lobby if key not in homes), key=lambda key: not _is_urgent(lobby[key][0]))
        self._close_slots(len(homeless))
        for digest in [key for key in lobby if key in homes]:
            self._let_in(homes[digest])
        for digest, number in zip(homeless, self._vacant_slots(), strict=False):
            slots[number] = Slot(digest)
            self._let_in(number)
        self._close_slots(len(lobby.keys() - {slot.digest for slot in slots}))

    def _vacant_slots(self) -> list[int]:
        """Least recently used first."""
        slots = self._state.slots
        vacant = [n for n, slot in enumerate(slots) if not self._users[n] and slot.contents is not Contents.LOADING]
        return sorted(vacant, key=lambda number: slots[number].idle_since)

    def _close_slots(self, wanted: int) -> None:
        """Have one draining for each adapter that waits. It stays closed, or a busy adapter would keep it for ever."""
        slots, lobby = self._state.slots, self._state.lobby

        def cost(number: int) -> tuple[bool, bool, int, bool, int]:
            slot, users = slots[number], len(self._users[number])
            return bool(users) or slot.digest in lobby, not slot.closed, users, slot.digest in lobby, slot.idle_since

        for place, number in enumerate(sorted(range(len(slots)), key=cost)):
            if place < wanted and not slots[number].closed:
                self._send_back_backlog(number)
            slots[number].closed = place < wanted

    def _send_back_backlog(self, number: int) -> None:
        """A closed slot serves one round of seats more, so that no wait depends on how long a backlog is."""
        for track in self.users(number)[self._seats :]:
            if not (track.first_admission or _is_urgent(track)):
                self.leave(track)
                self.enter(track)

    def _let_in(self, number: int) -> None:
        lobby, slot = self._state.lobby, self._state.slots[number]
        waiting = lobby[slot.digest]
        for track in list(takewhile(_is_urgent, waiting) if slot.closed else waiting):
            del waiting[0]
            track.slot = number
            self._users[number].add(track)
            self._queue.enter(track)
        if not waiting:
            del lobby[slot.digest]


_arrival = attrgetter("sequence.arrived_ns", "id")


def _is_urgent(track: Track) -> bool:
    """It was sent again after a fault, and is no newcomer."""
    return track.solo or track.produced > 0
