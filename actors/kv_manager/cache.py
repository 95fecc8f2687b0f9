"""The device's prefix cache as one thing, although each cache group has its nodes in the tree of its own pool."""

from collections import Counter
from collections.abc import Iterable, Sequence

from greenroom.actors.kv_manager.retention import lifetimes
from greenroom.actors.kv_manager.stock import Stock
from greenroom.actors.kv_manager.tree import PrefixTree, node_key, resumable_depth
from greenroom.messages.model import NO_PAGE, CacheGroup, Pool
from greenroom.messages.pages import Interest
from greenroom.messages.steps import Pages


class PrefixCache:
    def __init__(self, groups: Sequence[CacheGroup], stocks: list[Stock]) -> None:
        self.groups = groups
        self.stocks = stocks
        self._stock_of = [stocks[group.pool] for group in groups]

    def tree_of(self, group: int) -> PrefixTree:
        return self._stock_of[group].tree

    def has(self, key: bytes) -> bool:
        return key in self._stock_of[key[-1]].tree.nodes

    def resumable_depth(self, digests: Sequence[bytes]) -> int:
        return resumable_depth(self.groups, digests, self.has)

    def tables(self, digests: list[bytes]) -> Pages:
        """Those that a sequence needs to start from here."""
        return tuple(self._table(number, digests) for number in range(len(self.groups)))

    def hold(self, parent: bytes | None, digests: list[bytes], pages: Pages, *, lasting: bool, priority: int) -> None:
        """Any of these pages that were leased are the tree's from now on."""
        parents = [parent, *digests]
        for number, stock in enumerate(self._stock_of):
            for above, digest, page in zip(parents, digests, pages[number], strict=False):
                if page != NO_PAGE:
                    parent_key, key = above and node_key(above, number), node_key(digest, number)
                    stock.free += stock.tree.hold(parent_key, key, page, lasting=lasting, priority=priority)
            stock.leased.difference_update(pages[number])

    def let_go(self, key: bytes, page: int) -> None:
        stock = self._stock_of[key[-1]]
        stock.free += stock.tree.let_go(key, page)

    def forget(self, key: bytes) -> None:
        stock = self._stock_of[key[-1]]
        stock.free += stock.tree.forget(key)

    def prune(self, keys: list[bytes]) -> None:
        for stock in self.stocks:
            stock.free += stock.tree.prune(keys)

    def retain(self, interest: Interest, digests: list[bytes], depth: int) -> None:
        """For a sequence that starts from this depth."""
        for pool, stock in zip(Pool, self.stocks, strict=True):
            if interest.marks or stock.tree.retention.keepers:
                wishes = [
                    (index, number, ttl_s)
                    for number, group in enumerate(self.groups)
                    if group.pool is pool
                    for index, ttl_s in lifetimes(interest, group, depth, len(digests)).items()
                ]
                wishes.sort(reverse=True)
                stock.tree.retain(interest, [(node_key(digests[at], number), ttl_s) for at, number, ttl_s in wishes])

    def take_changes(self) -> list[bytes]:
        """The keys that have come or gone since this was last asked."""
        changes = []
        for stock in self.stocks:
            changes += stock.tree.changes
            stock.tree.changes.clear()
        return changes

    def audit(self, held: Iterable[tuple[bytes, int]]) -> None:
        """`held` has a key and its page for each hold."""
        counts: list[Counter[tuple[bytes, int]]] = [Counter() for _ in Pool]
        for key, page in held:
            counts[self.groups[key[-1]].pool][key, page] += 1
        for stock, own in zip(self.stocks, counts, strict=True):
            stock.audit(own)
        from_the_root = {number for number, group in enumerate(self.groups) if not (group.window or group.start)}
        self.stocks[Pool.PAGES].tree.audit_order(from_the_root)

    def _table(self, number: int, digests: list[bytes]) -> tuple[int, ...]:
        tree, kept = self.tree_of(number), self.groups[number].kept(len(digests))
        return tuple([tree.page(node_key(x, number)) if index in kept else NO_PAGE for index, x in enumerate(digests)])
