"""One pool, of pages or of slots. Each is free, leased to the scheduler, or in the prefix tree."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import msgspec

from greenroom.actors.kv_manager.eviction import Lineup
from greenroom.actors.kv_manager.retention import Retention
from greenroom.actors.kv_manager.tree import PrefixTree
from greenroom.messages.plan import Plan


class Stock(msgspec.Struct):
    capacity: int
    tree: PrefixTree = msgspec.field(default_factory=PrefixTree)
    leased: set[int] = set()
    free: list[int] = []
    # Pages from here up are free too. They go last, because the arena commits memory as pages are first written.
    untouched: int = 0

    @classmethod
    def empty(cls, plan: Plan, capacity: int) -> Self:
        retention = Retention(quota=int(capacity * plan.retention_share))
        return cls(capacity, PrefixTree(lineup=Lineup(plan.eviction_policy), retention=retention))

    def grant(self, count: int) -> tuple[int, ...]:
        pages = [self.free.pop() for _ in range(min(count, len(self.free)))]
        fresh = range(self.untouched, min(self.untouched + count - len(pages), self.capacity))
        self.untouched += len(fresh)
        pages += fresh
        while len(pages) < count and self.tree.idle:
            pages.append(self.tree.evict())
        self.leased.update(pages)
        return tuple(pages)

    def adopt(self, leased: Iterable[int]) -> None:
        """All that is neither one of these nor in the tree is free."""
        self.leased = set(leased)
        taken = self.leased.union(page for node in self.tree.nodes.values() for page in node.copies)
        self.untouched = max(taken, default=-1) + 1
        self.free = [page for page in reversed(range(self.untouched)) if page not in taken]

    def audit(self, held: Counter[tuple[bytes, int]]) -> None:
        """`held` counts the holders of each key's pages."""
        nodes = self.tree.nodes
        cached = [page for node in nodes.values() for page in node.copies]
        assert sorted([*self.free, *self.leased, *cached]) == list(range(self.untouched)), "a page has no one owner"
        assert self.untouched <= self.capacity
        counted = {(key, page): n for key, node in nodes.items() for page, n in node.copies.items() if n}
        assert counted.items() == held.items(), "the tree miscounts its holders"
        assert self.tree.idle.keys() == self.tree.lineup.places.keys() == nodes.keys() - {key for key, _ in held}
        self.tree.retention.audit()
