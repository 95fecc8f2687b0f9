"""The prefixes that clients have asked to keep. They are evicted last, so they never cost a running request a page.

Each tenant has its own list, in which a page lasts at least as long as its children. So what expires or is over the
quota goes from the tips. A page is listed from its request's admission, whether or not it is in the cache.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import msgspec

from greenroom.actors.kv_manager.checkpoints import PREFACE_TOKENS
from greenroom.messages.model import PAGE_TOKENS, CacheGroup
from greenroom.messages.pages import Interest

_NS_PER_S = 10**9


def lifetimes(interest: Interest, group: CacheGroup, depth: int, pages: int) -> dict[int, int]:
    """For a sequence of so many pages that starts from this depth: each index that it uses or marks, with its TTL."""
    ttls_s = dict.fromkeys(group.kept(depth), 0)
    for mark in sorted(interest.marks, key=lambda mark: mark.ttl_s):
        stop = min(mark.tokens // PAGE_TOKENS, pages)
        first = group.first_kept(min(max(0, mark.tokens - PREFACE_TOKENS) // PAGE_TOKENS, stop))
        ttls_s.update(dict.fromkeys(range(first, group.kept(stop).stop), mark.ttl_s))
    return ttls_s


class Shelf(msgspec.Struct):
    """One tenant's pages."""

    # For each TTL, the keys and when they were last used, oldest first. The protocols allow only a few TTLs.
    rows: dict[int, dict[bytes, int]] = {}

    def __post_init__(self) -> None:
        self.rows = {ttl_s: OrderedDict(row) for ttl_s, row in self.rows.items()}

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    def take(self, key: bytes) -> int:
        """Returns the TTL that it had, or 0 if it wasn't here."""
        for ttl_s, row in self.rows.items():
            if key in row:
                del row[key]
                if not row:
                    del self.rows[ttl_s]
                return ttl_s
        return 0

    def put(self, key: bytes, ttl_s: int, now_ns: int) -> None:
        if ttl_s not in self.rows:
            self.rows[ttl_s] = OrderedDict()
        self.rows[ttl_s][key] = now_ns

    def oldest(self) -> list[tuple[int, int, bytes]]:
        """The last use, TTL and key of each row's first."""
        return [(row[key], ttl_s, key) for ttl_s, row in self.rows.items() for key in (next(iter(row)),)]


class Retention(msgspec.Struct):
    quota: int = 0
    now_ns: int = 0  # The latest arrival of any request.
    shelves: dict[str, Shelf] = {}
    keepers: dict[bytes, int] = {}  # How many tenants list each key.

    def renew(self, interest: Interest, wishes: Sequence[tuple[bytes, int]]) -> list[bytes]:
        """Takes keys and TTLs, tips first. A TTL of 0 only refreshes. Returns the keys whose standing may be new."""
        self.now_ns = max(self.now_ns, interest.arrived_ns)
        changed = list(self._expire())
        shelf = self.shelves.setdefault(interest.tenant, Shelf())
        for key, asked_s in wishes:
            had_s = shelf.take(key)
            if had_s or asked_s:
                shelf.put(key, max(had_s, asked_s), self.now_ns)
            if asked_s and not had_s:
                self.keepers[key] = self.keepers.get(key, 0) + 1
                changed.append(key)
        changed += self._trim()
        self.shelves = {tenant: shelf for tenant, shelf in self.shelves.items() if shelf.rows}
        return changed

    def audit(self) -> None:
        listed = [key for shelf in self.shelves.values() for row in shelf.rows.values() for key in row]
        assert len(listed) == sum(self.keepers.values()) and set(listed) == self.keepers.keys()
        assert len(self.keepers) <= self.quota, "more is retained than the quota allows"

    def _expire(self) -> Iterable[bytes]:
        for shelf in self.shelves.values():
            while due := [key for used_ns, ttl_s, key in shelf.oldest() if used_ns + ttl_s * _NS_PER_S < self.now_ns]:
                yield from (self._drop(shelf, key) for key in due)

    def _trim(self) -> Iterable[bytes]:
        """The tenant with the most gives up what it used longest ago, so each can count on an equal share."""
        while len(self.keepers) > self.quota:
            *others, shelf = sorted(self.shelves.values(), key=len)
            lead = len(shelf) - (len(others[-1]) if others else 0)
            for _ in range(max(1, min(lead, len(self.keepers) - self.quota))):
                yield self._drop(shelf, min(shelf.oldest())[-1])

    def _drop(self, shelf: Shelf, key: bytes) -> bytes:
        shelf.take(key)
        if keepers := self.keepers.pop(key) - 1:
            self.keepers[key] = keepers
        return key
