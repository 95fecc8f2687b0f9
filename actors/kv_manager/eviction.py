"""Which cached page goes first. A policy says what a page is worth, and a `Lineup` gives up the one worth least.

A sequence uses every page before its last, and lets go from the tip. So under any policy that never values a page less
for more uses, a better priority or a higher floor, a child goes before its parent.
"""

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush

import msgspec

from greenroom.messages.config import EvictionPolicy


class Usage(msgspec.Struct, array_like=True):
    """What a policy knows of a page."""

    uses: int = 0
    priority: int = 0  # The best, which is the lowest, of the requests that have used it.

    def add(self, priority: int) -> None:
        self.priority = min(self.priority, priority) if self.uses else priority
        self.uses += 1


# From a page's usage and the floor, which is the most that an evicted page has been worth.
Policy = Callable[[Usage, int], int]

POLICIES: dict[EvictionPolicy, Policy] = {
    "lru": lambda usage, floor: 0,
    "lfu": lambda usage, floor: floor + usage.uses,  # The floor rises, so what was popular long ago goes in the end.
    "priority": lambda usage, floor: -usage.priority,
}

_Place = tuple[bool, int, int, bytes]  # Whether it is retained, its worth, when it was added, and its key.


class Lineup(msgspec.Struct):
    """The keys that may be evicted: retained ones last, and of equal worth the oldest first. Each step is O(log n)."""

    policy: EvictionPolicy = "lru"
    places: dict[bytes, _Place] = {}
    heap: list[_Place] = []  # It also has places that are out of date, which are skipped.
    floor: int = 0
    additions: int = 0

    def __len__(self) -> int:
        return len(self.places)

    def __contains__(self, key: bytes) -> bool:
        return key in self.places

    def __iter__(self) -> Iterator[bytes]:
        """In the order of eviction. This sorts them all."""
        return (key for *_, key in sorted(self.places.values()))

    def add(self, key: bytes, usage: Usage, *, retained: bool = False) -> None:
        """Add a child before its parent. A key that is here already moves."""
        self.additions += 1
        self._place((retained, POLICIES[self.policy](usage, self.floor), self.additions, key))

    def retain(self, key: bytes, *, retained: bool) -> None:
        if (place := self.places.get(key)) and place[0] != retained:
            self._place((retained, *place[1:]))

    def discard(self, key: bytes) -> None:
        self.places.pop(key, None)

    def first(self) -> bytes:
        while self.places.get(self.heap[0][-1]) != self.heap[0]:
            heappop(self.heap)
        return self.heap[0][-1]

    def pop(self) -> bytes:
        retained, worth, _, key = self.places.pop(self.first())
        if not retained:
            self.floor = max(self.floor, worth)
        return key

    def _place(self, place: _Place) -> None:
        self.places[place[-1]] = place
        heappush(self.heap, place)
        if len(self.heap) > 2 * len(self.places):
            self.heap = list(self.places.values())
            heapify(self.heap)
