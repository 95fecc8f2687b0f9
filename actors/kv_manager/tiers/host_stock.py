"""One pool's frames of host memory, and the pages that they hold."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from greenroom.actors.kv_manager.eviction import Lineup, Usage


class HostStock(msgspec.Struct):
    """A frame is used by the key that it holds, and by each order that names it. It is free once all are done."""

    capacity: int
    lineup: Lineup
    frames: dict[bytes, int] = {}
    users: dict[int, int] = {}
    free: list[int] = []  # The frames above all that have ever been taken are free too.

    @property
    def spare(self) -> int:
        return self.capacity - len(self.users)

    def take(self, count: int) -> tuple[int, ...]:
        """Up to so many frames for an order to fill. Pages are evicted for them."""
        while self.spare < count and self.lineup:
            self.drop(self.lineup.pop())
        frames = []
        for _ in range(min(count, self.spare)):
            frames.append(frame := self.free.pop() if self.free else len(self.users))
            self.users[frame] = 1
        return tuple(frames)

    def lend(self, keys: Iterable[bytes]) -> tuple[int, ...]:
        """These pages' frames, for an order to read."""
        frames = tuple(self.frames[key] for key in keys)
        for frame in frames:
            self.users[frame] += 1
        return frames

    def give_back(self, frames: Iterable[int]) -> None:
        for frame in frames:
            if users := self.users.pop(frame) - 1:
                self.users[frame] = users
            else:
                self.free.append(frame)

    def put(self, key: bytes, frame: int, usage: Usage, *, retained: bool) -> None:
        if key not in self.frames:
            self.frames[key] = frame
            self.users[frame] += 1
        self.lineup.add(key, usage, retained=retained)

    def drop(self, key: bytes) -> None:
        if key in self.frames:
            self.lineup.discard(key)
            self.give_back([self.frames.pop(key)])

    def audit(self, in_orders: Iterable[int]) -> None:
        assert self.users == Counter([*self.frames.values(), *in_orders]), "the host miscounts a frame's users"
        taken = sorted([*self.users, *self.free])
        assert taken == list(range(len(taken))) and len(taken) <= self.capacity, "a frame has no one owner"
        assert self.lineup.places.keys() == self.frames.keys()
