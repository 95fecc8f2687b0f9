"""The way down. Pages are written through as they are filled, so evicting one never waits for a copy.

A page isn't held while it is copied. If it gets a new owner meanwhile, the copy is thrown away.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import filterfalse, islice
from operator import attrgetter

import msgspec

from greenroom.actors.kv_manager.tiers.depot import Depot
from greenroom.messages.model import Pool
from greenroom.messages.tiers import Copied, Copy, Filed, Label, Write

_MOST_WAITING = 1 << 17  # In each line, while a disk hangs.

Line = dict[bytes, Label]  # Oldest first.


class Outgoing(msgspec.Struct):
    ticket: int
    order: Copy
    labels: Line  # Those whose copies still count.
    keys: tuple[bytes, ...]  # For each of the order's pages.

    @property
    def is_copying(self) -> bool:
        """Otherwise it waits for its fence."""
        return self.ticket == self.order.ticket


class SaverState(msgspec.Struct):
    uncopied: list[Line] = msgspec.field(default_factory=lambda: [{} for _ in Pool])
    outgoing: Outgoing | None = None
    unwritten: list[Line] = msgspec.field(default_factory=lambda: [{} for _ in Pool])
    used: Line = {}
    spoiled: set[bytes] = set()
    writing: Write | None = None


class Saver:
    """It has one Copy and one Write under way at most."""

    def __init__(self, state: SaverState, depot: Depot) -> None:
        self._state = state
        self._depot = depot
        self._tiering = depot.plan.tiering

    @property
    def is_busy(self) -> bool:
        return bool(self._state.outgoing or self._state.writing or any(self._state.uncopied))

    def filled(self, keys: Iterable[bytes]) -> None:
        for label in self._labels(keys, {}):
            self._save(label)

    def hurry(self, keys: Iterable[bytes]) -> None:
        """Those that only the device has go to the front of the line."""
        due = [key for key in keys if not self._depot.on_host(key)]
        for pool, line in zip(Pool, self._state.uncopied, strict=True):
            labels = self._labels((key for key in due if self._depot.pool_of(key) is pool), {})
            self._state.uncopied[pool] = {label.key: label for label in labels} | line

    def is_copying(self, key: bytes) -> bool:
        """Whether it is on its way to the host."""
        state, depot = self._state, self._depot
        if depot.on_host(key):
            return False
        waits = key in state.uncopied[depot.pool_of(key)] and depot.on_device(key)
        return waits or bool(state.outgoing and key in state.outgoing.labels)

    def used(self, keys: Iterable[bytes], keeps_s: Mapping[bytes, int]) -> None:
        """A sequence has ended. The lower tiers rank its pages as the device does, and get those that they lack."""
        depot, labels, lines = self._depot, self._labels(keys, keeps_s), self._lines()
        for label in reversed(labels):
            if depot.on_host(label.key):
                depot.keep_on_host(label.key, depot.hosts[depot.pool_of(label.key)].frames[label.key])
        for label in labels:
            if line := next((line for line in lines if label.key in line), None):
                _join(line, label)
            elif self._tiering.host and not depot.on_host(label.key):
                self._save(label)
            elif self._tiering.disk_bytes:
                _join(self._state.used, label)

    def spoil(self, keys: Iterable[bytes]) -> None:
        """Those that the device still has are in use by others, who vouch for them."""
        state, lines = self._state, self._lines()
        for key in filterfalse(self._depot.on_device, keys):
            for line in lines:
                line.pop(key, None)
            self._depot.hosts[self._depot.pool_of(key)].drop(key)
            if self._tiering.disk_bytes and len(state.spoiled) < _MOST_WAITING:
                state.spoiled.add(key)

    def reused(self, pool: Pool, pages: Sequence[int]) -> None:
        """These are about to be overwritten."""
        if (outgoing := self._state.outgoing) and outgoing.is_copying and outgoing.order.pool is pool:
            doomed = set(pages)
            for key, page in zip(outgoing.keys, outgoing.order.pages, strict=True):
                if page in doomed:
                    outgoing.labels.pop(key, None)

    def distrust(self) -> None:
        if self._state.outgoing:
            self._state.outgoing.labels.clear()

    def advance(self) -> None:
        state = self._state
        # Slots go first: they are few, and a hybrid's pages are of no use without them.
        for pool in reversed(Pool):
            if not state.writing and (state.unwritten[pool] or (pool is Pool.PAGES and (state.used or state.spoiled))):
                self._write(pool)
        for pool in reversed(Pool):
            if state.uncopied[pool] and self._depot.state.fenced and not state.outgoing:
                self._copy(pool)

    def copied(self, copied: Copied) -> None:
        state, depot, outgoing = self._state, self._depot, self._state.outgoing
        if outgoing is None or outgoing.ticket != copied.ticket:
            return
        if outgoing.is_copying and depot.plan.shares_cache and not copied.failed:
            # The step that ran beside the copy may have been scribbling on its way to a crash.
            outgoing.ticket = depot.fence()
            return
        state.outgoing, pool = None, outgoing.order.pool
        labels = {} if copied.failed else outgoing.labels
        for key, frame in reversed(list(zip(outgoing.keys, outgoing.order.frames, strict=True))):
            if key in labels:
                depot.keep_on_host(key, frame)
        for label in labels.values() if self._tiering.disk_bytes else ():
            _join(state.unwritten[pool], label)
        depot.state.host_traffic.written_bytes += len(labels) * depot.plan.unit_bytes[pool]
        depot.hosts[pool].give_back(outgoing.order.frames)

    def filed(self, filed: Filed) -> None:
        state, depot, write = self._state, self._depot, self._state.writing
        if write is None or write.ticket != filed.ticket:
            return
        state.writing, found = None, set(filed.found)
        depot.hosts[write.pool].give_back(write.frames)
        depot.state.disk_traffic.written_bytes += filed.written * depot.plan.unit_bytes[write.pool]
        for label in write.used:
            if label.key not in found:
                self._save(label)

    def frames(self, pool: Pool) -> list[int]:
        orders = self._state.writing, self._state.outgoing and self._state.outgoing.order
        return [frame for order in orders if order and order.pool is pool for frame in order.frames]

    def _lines(self) -> list[Line]:
        state = self._state
        return [*state.uncopied, state.outgoing.labels if state.outgoing else {}, *state.unwritten, state.used]

    def _labels(self, keys: Iterable[bytes], keeps_s: Mapping[bytes, int]) -> list[Label]:
        nodes = ((key, self._depot.tree_of(key).nodes.get(key)) for key in keys)
        return [Label(key, node.parent, keeps_s.get(key, 0)) for key, node in nodes if node]

    def _save(self, label: Label) -> None:
        state, pool = self._state, self._depot.pool_of(label.key)
        if not self._depot.on_host(label.key):
            _join(state.uncopied[pool], label)
        elif self._tiering.disk_bytes:
            _join(state.unwritten[pool], label)

    def _copy(self, pool: Pool) -> None:
        depot, line, host = self._depot, self._state.uncopied[pool], self._depot.hosts[pool]
        batch = self._tiering.batches[pool]
        if not self._tiering.host:  # What is in the frames waits for the disk, and a restore needs some too.
            batch = min(batch, host.spare - batch)
        labels = _leave(line, batch, lambda key: depot.on_device(key) and not depot.on_host(key))
        if frames := host.take(len(labels)):
            keys = tuple(labels)[: len(frames)]
            order = Copy(depot.ticket(), pool, tuple(map(depot.stocks[pool].tree.page, keys)), frames)
            self._state.outgoing = Outgoing(depot.order(order), order, {key: labels[key] for key in keys}, keys)

    def _write(self, pool: Pool) -> None:
        state, depot, host = self._state, self._depot, self._depot.hosts[pool]
        labels = _leave(state.unwritten[pool], self._tiering.batches[pool], depot.on_host)
        used, spoiled = tuple(state.used.values()), tuple(sorted(state.spoiled))
        if labels or used or spoiled:
            state.writing = Write(depot.ticket(), pool, tuple(labels.values()), host.lend(labels), used, spoiled)
            state.used, state.spoiled = {}, set()
            depot.order(state.writing)
        for key in () if self._tiering.host else labels:
            host.drop(key)


def _join(line: Line, label: Label) -> None:
    if earlier := line.get(label.key):
        line[label.key] = max(earlier, label, key=attrgetter("keep_s"))
    elif len(line) < _MOST_WAITING:
        line[label.key] = label


def _leave(line: Line, count: int, is_due: Callable[[bytes], bool]) -> Line:
    """Take up to so many from the front, and throw out any on the way that are no longer due."""
    due: Line = {}
    while line and len(due) < count:
        for key in list(islice(line, count - len(due))):
            label = line.pop(key)
            if is_due(key):
                due[key] = label
    return due
