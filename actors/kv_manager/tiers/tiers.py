"""All that the KV manager's core knows of the lower tiers."""

from collections.abc import Container, Iterable, Iterator
from typing import Self

import msgspec
from msgspec.structs import astuple, replace

from greenroom.actors.kv_manager.cache import PrefixCache
from greenroom.actors.kv_manager.eviction import Lineup
from greenroom.actors.kv_manager.tiers.depot import Depot, DepotState, Send
from greenroom.actors.kv_manager.tiers.host_stock import HostStock
from greenroom.actors.kv_manager.tiers.lender import Lender, Loan
from greenroom.actors.kv_manager.tiers.restorer import Restorer, RestorerState
from greenroom.actors.kv_manager.tiers.saver import Saver, SaverState
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.handoff import Borrow, Fetched, Returned
from greenroom.messages.model import Pool
from greenroom.messages.plan import Plan
from greenroom.messages.tiers import Copied, Filed, Overdue, Tally


class TiersState(msgspec.Struct):
    """It outlives a cache generation. What has reached a lower tier was copied before any fault."""

    depot: DepotState
    saver: SaverState = msgspec.field(default_factory=SaverState)
    restorer: RestorerState = msgspec.field(default_factory=RestorerState)
    loans: dict[int, Loan] = {}  # By the ferry's ticket.
    fence: int = 0  # The ticket of the one that followed the last holdings.
    disk: Filed = Filed(0)  # Its last word.

    @classmethod
    def empty(cls, plan: Plan) -> Self:
        return cls(DepotState([HostStock(frames, Lineup(plan.eviction_policy)) for frames in plan.tiering.frames]))


class Tiers:
    def __init__(self, state: TiersState, plan: Plan, cache: PrefixCache, send: Send) -> None:
        self._state = state
        self._plan = plan
        self.saves = plan.tiering.saves
        self._depot = Depot(state.depot, plan, cache, send)
        self.saver = Saver(state.saver, self._depot)
        self.restorer = Restorer(state.restorer, self._depot, self.lease)
        self._lender = Lender(state.loans, self._depot, self.saver)

    def lease(self, pool: Pool, count: int) -> tuple[int, ...]:
        """The one way to get pages to write to."""
        pages = self._depot.stocks[pool].grant(count)
        self.saver.reused(pool, pages)
        return pages

    def holds_any(self, pool: Pool) -> bool:
        """Whether restores have pages, which the scheduler takes to be unused."""
        keys = (key for key, _ in self.restorer.held())
        return bool(self.restorer.leased(pool)) or any(self._depot.pool_of(key) is pool for key in keys)

    def receive(self, message: Copied | Filed | Overdue | Fetched | Borrow | Returned) -> None:
        state = self._state
        match message:
            case Copied():
                state.depot.with_executor.pop(message.ticket, None)
                state.depot.fenced |= message.ticket == state.fence
                state.depot.host_traffic.faults += message.failed
                self.saver.copied(message)
                self.restorer.copied(message)
            case Filed():
                state.disk = replace(message, found=())
                self.saver.filed(message)
                self.restorer.filed(message)
            case Overdue():
                self.restorer.overdue(message.ticket)
            case Fetched():
                state.depot.peer_traffic.faults += message.failed
                self.restorer.fetched(message)
            case Borrow():
                self._lender.borrow(message)
            case Returned():
                self._lender.take_back(message.ticket)

    def advance(self, holders: Container[str]) -> None:
        """Lend and save what can be, at the end of a turn."""
        if self._plan.tiering:
            self._lender.advance(holders)
            self.saver.advance()
            self._lender.advance(holders)  # The saver may have given up on a page.

    def recast(self, before: Roster, roster: Roster) -> None:
        if roster.generation != before.generation:
            self._state.fence, self._state.depot.fenced = 0, False
            self.saver.distrust()
            self.restorer.stop_all()
        if roster.replaced(before, Actor.EXECUTOR):
            self._depot.order_again()

    def fence(self) -> None:
        """After holdings. Pages that they free may be named by an old scheduler's steps, or an old manager's copies."""
        self._state.fence, self._state.depot.fenced = self._depot.fence(), False

    def tallies(self) -> Iterator[Tally]:
        state, plan, size = self._state, self._plan, self._size_bytes
        yield Tally("device", size(plan.pool_sizes), size(len(stock.tree.nodes) for stock in self._depot.stocks))
        if plan.tiering.host:
            used_bytes = size(len(host.frames) for host in self._depot.hosts)
            yield Tally("host", plan.frame_bytes, used_bytes, *astuple(state.depot.host_traffic))
        if plan.tiering.disk_bytes:
            tally = Tally("disk", plan.tiering.disk_bytes, state.disk.used_bytes, *astuple(state.depot.disk_traffic))
            yield replace(tally, faults=tally.faults + state.disk.faults)
        if plan.tiering.role:
            yield Tally("peer", 0, 0, *astuple(state.depot.peer_traffic))

    def audit(self) -> None:
        for pool, host, stock in zip(Pool, self._depot.hosts, self._depot.stocks, strict=True):
            host.audit([*self.saver.frames(pool), *self.restorer.frames(pool), *self._lender.frames(pool)])
            assert stock.leased.issuperset(self.restorer.leased(pool)), "a page was freed in mid-copy"

    def _size_bytes(self, counts: Iterable[int]) -> int:
        return self._plan.model.cache_bytes(*counts)
