"""What saving, restoring and lending share: the device's and the host's stocks, and the way that orders go out."""

from collections.abc import Callable

import msgspec

from greenroom.actors.kv_manager.cache import PrefixCache
from greenroom.actors.kv_manager.eviction import Usage
from greenroom.actors.kv_manager.tiers.host_stock import HostStock
from greenroom.actors.kv_manager.tree import PrefixTree
from greenroom.actors.runtime.core import Outside
from greenroom.messages.cast import Actor
from greenroom.messages.handoff import Fetch, Lent
from greenroom.messages.model import Pool
from greenroom.messages.plan import Plan
from greenroom.messages.tiers import Copy, Read, Seek, Write
from greenroom.messages.wire import CoreMessage

Send = Callable[[Actor | Outside, CoreMessage], None]


class Traffic(msgspec.Struct):
    """One tier's, since this KV manager started."""

    written_bytes: int = 0
    read_bytes: int = 0
    faults: int = 0


class DepotState(msgspec.Struct):
    hosts: list[HostStock]  # For each pool.
    tickets: int = 0
    with_executor: dict[int, Copy] = {}  # Unanswered, by ticket.
    fenced: bool = False  # The device's pages can be trusted, and no step can write to one that is free.
    host_traffic: Traffic = msgspec.field(default_factory=Traffic)
    disk_traffic: Traffic = msgspec.field(default_factory=Traffic)
    peer_traffic: Traffic = msgspec.field(default_factory=Traffic)


class Depot:
    def __init__(self, state: DepotState, plan: Plan, cache: PrefixCache, send: Send) -> None:
        self.state = state
        self.plan = plan
        self.cache = cache
        self.stocks = cache.stocks
        self.hosts = state.hosts
        self._send = send

    def pool_of(self, key: bytes) -> Pool:
        return self.plan.model.cache_groups[key[-1]].pool

    def tree_of(self, key: bytes) -> PrefixTree:
        return self.cache.tree_of(key[-1])

    def on_device(self, key: bytes) -> bool:
        return self.cache.has(key)

    def on_host(self, key: bytes) -> bool:
        return key in self.hosts[self.pool_of(key)].frames

    def keep_on_host(self, key: bytes, frame: int) -> None:
        """A page is worth as much on the host as on the device."""
        tree = self.tree_of(key)
        usage = node.usage if (node := tree.nodes.get(key)) else Usage()
        self.hosts[self.pool_of(key)].put(key, frame, usage, retained=key in tree.retention.keepers)

    def ticket(self) -> int:
        self.state.tickets += 1
        return self.state.tickets

    def order(self, order: Copy | Seek | Read | Write | Fetch) -> int:
        """Returns its ticket."""
        if isinstance(order, Copy) and not (order.pages and self.plan.shares_cache):
            self.state.with_executor[order.ticket] = order
            self._send(Actor.EXECUTOR, order)
        else:
            self._send(Outside.PORTER, order)
        return order.ticket

    def tell(self, lent: Lent) -> None:
        self._send(Outside.PORTER, lent)

    def fence(self) -> int:
        return self.order(Copy(self.ticket()))

    def order_again(self) -> None:
        """For a new executor. The last has been reaped, so it copies no more."""
        for order in self.state.with_executor.values():
            self._send(Actor.EXECUTOR, order)
