"""The way up, for a Match that is parked meanwhile. Pages return a batch at a time, from the head of the prefix.

The disk and a peer only fill frames, and the device's pages are taken once that is done. So no page waits for them.
A restore can stop after any batch: its Match then gets what has come.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

import msgspec

from greenroom.actors.kv_manager.tiers.depot import Depot
from greenroom.actors.kv_manager.tree import node_key, resumable_depth
from greenroom.messages.handoff import Ask, Fetch, Fetched, Source
from greenroom.messages.model import Pool
from greenroom.messages.pages import Interest
from greenroom.messages.tiers import Copied, Copy, Filed, Label, Read, Seek, TierName


class Restore(msgspec.Struct):
    digests: list[bytes]
    priority: int
    lender: Source | None
    seek: int = 0  # The ticket of the question to the disk, until it is answered.
    peer_seek: int = 0  # The same for its lender.
    on_disk: set[bytes] = set()
    at_peer: set[bytes] = set()
    wanted: list[Label] = []  # The next is last. Those on their way stay here until they arrive.
    held: dict[bytes, int] = {}  # So that the end of a prefix doesn't evict its start.

    @property
    def is_seeking(self) -> bool:
        return bool(self.seek or self.peer_seek)


class Trip(msgspec.Struct):
    """A batch on its way: from the disk or a peer to its frames, or from those to its pages."""

    restore: str | None  # None once nobody waits for it.
    pool: Pool
    labels: list[Label]
    frames: tuple[int, ...]
    pages: tuple[int, ...] = ()  # They count as leased.
    source: TierName = "host"


class RestorerState(msgspec.Struct):
    restores: dict[str, Restore] = {}  # By the Match's id, oldest first.
    trips: dict[int, Trip] = {}  # By ticket. All but one are overdue.
    overdue: set[int] = set()  # While there are any, the disk is left alone.


class Restorer:
    def __init__(self, state: RestorerState, depot: Depot, lease: Callable[[Pool, int], tuple[int, ...]]) -> None:
        self._state = state
        self._depot = depot
        self._lease = lease
        self._groups = depot.plan.model.cache_groups

    def begin(self, restore_id: str, digests: list[bytes], depth: int, interest: Interest) -> None:
        """The device has the first `depth` pages."""
        depot = self._depot
        self._state.restores[restore_id] = restore = Restore(digests, interest.priority, interest.lender)
        if depot.plan.tiering.disk_bytes and not self._state.overdue:
            restore.seek = depot.order(Seek(depot.ticket(), self._lacking(digests, depth)))
        if restore.lender:
            ask = Ask(self._lacking(digests, depth), seeks_for=restore.lender.request_id)
            restore.peer_seek = depot.order(Fetch(depot.ticket(), restore.lender.address, ask))
        self._survey(restore)
        self.advance()

    def is_restoring(self, restore_id: str) -> bool:
        restore = self._state.restores.get(restore_id)
        return restore is not None and bool(restore.is_seeking or restore.wanted)

    def end(self, restore_id: str) -> None:
        if restore_id in self._state.restores:
            self._stop(restore_id)
            for key, page in reversed(self._state.restores.pop(restore_id).held.items()):
                self._depot.cache.let_go(key, page)

    def stop_all(self) -> None:
        for restore_id in self._state.restores:
            self._stop(restore_id)

    def advance(self) -> None:
        state = self._state
        for restore_id, restore in state.restores.items() if self._depot.state.fenced else ():
            while restore.wanted and not restore.is_seeking and state.trips.keys() <= state.overdue:
                self._set_out(restore_id, restore)

    def filed(self, filed: Filed) -> None:
        state, found = self._state, set(filed.found)
        state.overdue.discard(filed.ticket)
        for restore in state.restores.values():
            if restore.seek == filed.ticket:
                restore.seek, restore.on_disk = 0, found
                self._survey(restore)
        if trip := state.trips.pop(filed.ticket, None):
            if trip.restore is not None and (missing := trip.labels[len(found) :]):
                state.restores[trip.restore].on_disk.discard(missing[0].key)
            self._bring_in(trip, 0 if trip.restore is None else len(found))

    def fetched(self, fetched: Fetched) -> None:
        """A lender that has failed once isn't asked again."""
        state, count = self._state, len(fetched.found)
        for restore in state.restores.values():
            if restore.peer_seek == fetched.ticket:
                restore.peer_seek, restore.at_peer = 0, set(fetched.found)
                self._survey(restore)
        if trip := state.trips.pop(fetched.ticket, None):
            if trip.restore is not None and (missing := trip.labels[count:]):
                restore = state.restores[trip.restore]
                restore.at_peer = set() if fetched.failed else restore.at_peer - {missing[0].key}
            self._bring_in(trip, 0 if trip.restore is None else count)

    def overdue(self, ticket: int) -> None:
        """Every restore makes do without the disk."""
        state = self._state
        state.overdue.add(ticket)
        self._depot.state.disk_traffic.faults += 1
        for trip in state.trips.values():
            if trip.source == "disk" and not trip.pages:
                trip.restore = None
        for restore in state.restores.values():
            if restore.seek or (restore.wanted and restore.on_disk):
                restore.seek, restore.on_disk = 0, set()
                self._survey(restore)

    def copied(self, copied: Copied) -> None:
        depot, trip = self._depot, self._state.trips.pop(copied.ticket, None)
        if trip is None:
            return
        stock = depot.stocks[trip.pool]
        stock.leased.difference_update(trip.pages)
        if trip.restore is not None and copied.failed:
            self._stop(trip.restore)
        if trip.restore is None or copied.failed:
            stock.free += trip.pages
        else:
            self._arrive(self._state.restores[trip.restore], trip)
        depot.hosts[trip.pool].give_back(trip.frames)

    def held(self) -> Iterator[tuple[bytes, int]]:
        for restore in self._state.restores.values():
            yield from restore.held.items()

    def leased(self, pool: Pool) -> list[int]:
        return [page for trip in self._state.trips.values() if trip.pool is pool for page in trip.pages]

    def frames(self, pool: Pool) -> list[int]:
        return [frame for trip in self._state.trips.values() if trip.pool is pool for frame in trip.frames]

    def _stop(self, restore_id: str) -> None:
        restore = self._state.restores[restore_id]
        restore.seek, restore.peer_seek, restore.wanted = 0, 0, []
        for trip in self._state.trips.values():
            if trip.restore == restore_id:
                trip.restore = None

    def _lacking(self, digests: list[bytes], depth: int) -> tuple[bytes, ...]:
        """All that might help a match past this depth."""
        keys = (
            node_key(digest, number)
            for number, group in enumerate(self._groups)
            for digest in digests[group.first_kept(depth) : group.kept(len(digests)).stop]
        )
        return tuple(key for key in keys if not self._depot.on_device(key))

    def _source(self, restore: Restore, key: bytes) -> TierName | None:
        """The nearest tier that has it."""
        if self._depot.on_device(key):
            return "device"
        if self._depot.on_host(key):
            return "host"
        return "peer" if key in restore.at_peer else "disk" if key in restore.on_disk else None

    def _survey(self, restore: Restore) -> None:
        """Aim for the longest prefix that the tiers have between them."""
        digests = restore.digests
        depth = resumable_depth(self._groups, digests, lambda key: self._source(restore, key) is not None)
        kept = [group.kept(depth) for group in self._groups]
        restore.wanted = [
            Label(node_key(digests[index], number), node_key(digests[index - 1], number) if index else None)
            for index in range(min(own.start for own in kept), depth)
            for number, own in enumerate(kept)
            if index in own
        ]
        self._hold_arrivals(restore, restore.wanted)
        restore.wanted = [label for label in reversed(restore.wanted) if label.key not in restore.held]

    def _hold_arrivals(self, restore: Restore, labels: Sequence[Label]) -> None:
        """Whoever brought or computed them."""
        for label in labels:
            if self._depot.on_device(label.key) and label.key not in restore.held:
                self._hold(restore, label, self._depot.tree_of(label.key).page(label.key))

    def _hold(self, restore: Restore, label: Label, page: int) -> None:
        stock = self._depot.stocks[self._depot.pool_of(label.key)]
        if label.key in restore.held:
            stock.free.append(page)
        else:
            stock.free += stock.tree.hold(label.parent, label.key, page, lasting=True, priority=restore.priority)
            restore.held[label.key] = page

    def _set_out(self, restore_id: str, restore: Restore) -> None:
        """Start the next batch, or else shorten what is wanted."""
        depot, first = self._depot, restore.wanted[-1]
        pool, source = depot.pool_of(first.key), self._source(restore, first.key)
        if source == "device":
            self._hold_arrivals(restore, [restore.wanted.pop()])
            return
        if source is None:
            self._survey(restore)
            return

        def travels_with_first(label: Label) -> bool:
            return depot.pool_of(label.key) is pool and self._source(restore, label.key) == source

        host = depot.hosts[pool]
        labels = list(takewhile(travels_with_first, reversed(restore.wanted[-depot.plan.tiering.batches[pool] :])))
        keys = tuple(label.key for label in labels)
        if source == "host":
            self._bring_in(Trip(restore_id, pool, labels, host.lend(keys)), len(labels))
        elif frames := host.take(len(labels)):
            ticket, keys = depot.ticket(), keys[: len(frames)]
            self._state.trips[ticket] = Trip(restore_id, pool, labels[: len(frames)], frames, source=source)
            if source == "peer" and restore.lender:
                depot.order(Fetch(ticket, restore.lender.address, Ask(keys), frames))
            else:
                depot.order(Read(ticket, pool, keys, frames))
        else:
            self._stop(restore_id)

    def _bring_in(self, trip: Trip, count: int) -> None:
        """So many of its frames are full."""
        depot = self._depot
        trip.pages = self._lease(trip.pool, count) if depot.state.fenced else ()
        depot.hosts[trip.pool].give_back(trip.frames[len(trip.pages) :])
        trip.frames, trip.labels = trip.frames[: len(trip.pages)], trip.labels[: len(trip.pages)]
        if trip.pages:
            ticket = depot.order(Copy(depot.ticket(), trip.pool, trip.pages, trip.frames, to_device=True))
            self._state.trips[ticket] = trip
        elif count and trip.restore is not None:
            self._stop(trip.restore)

    def _arrive(self, restore: Restore, trip: Trip) -> None:
        depot = self._depot
        for label, page in zip(trip.labels, trip.pages, strict=True):
            self._hold(restore, label, page)
        while restore.wanted and restore.wanted[-1].key in restore.held:
            restore.wanted.pop()
        if trip.source != "host" and depot.plan.tiering.host:
            for label, frame in zip(trip.labels, trip.frames, strict=True):
                depot.keep_on_host(label.key, frame)
        traffics = {
            "host": depot.state.host_traffic,
            "disk": depot.state.disk_traffic,
            "peer": depot.state.peer_traffic,
        }
        traffics[trip.source].read_bytes += len(trip.pages) * depot.plan.unit_bytes[trip.pool]
