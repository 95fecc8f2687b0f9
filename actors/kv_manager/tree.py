"""The prefix cache: a radix tree with one page of tokens on each edge.

A page's digest covers its parent's digest and its own tokens, so it stands for all that shaped its KV. A node's key is
that and its cache group, so a dictionary finds it with no walk from the root. That lets the tree of a group which
keeps only its latest pages have gaps.
"""

from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from greenroom.actors.kv_manager.eviction import Lineup, Usage
from greenroom.actors.kv_manager.retention import Retention
from greenroom.messages.model import PAGE_TOKENS, CacheGroup
from greenroom.messages.pages import Interest
from greenroom.messages.plan import Plan

_DIGEST_BYTES = 16


def page_identity(plan: Plan) -> bytes:
    """A digest of all that a page's bytes depend on, other than its key."""
    model = replace(plan.model, weight_bytes=0, shares=())  # Replicas that share experts differ in these.
    return blake2b(repr((plan.fingerprint, plan.software_digest, model)).encode()).digest()


def root_digest(salt: str) -> bytes:
    return blake2b(salt.encode(), digest_size=_DIGEST_BYTES, person=b"root").digest()


def page_digests(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The digests of the full pages that these tokens make below `parent`."""
    digests = []
    for stop in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        edge = array("Q", tokens[stop - PAGE_TOKENS : stop]).tobytes()
        digests.append(parent := blake2b(parent + edge, digest_size=_DIGEST_BYTES).digest())
    return digests


def matchable_digests(salt: str, tokens: Sequence[int]) -> list[bytes]:
    """The last known token is always computed again, since its logits aren't cached."""
    return page_digests(root_digest(salt), tokens[:-1])


def node_key(digest: bytes, group: int) -> bytes:
    return b"%b%c" % (digest, group)


def resumable_depth(groups: Sequence[CacheGroup], digests: Sequence[bytes], has: Callable[[bytes], bool]) -> int:
    """The longest prefix of which every group has all that it would keep."""
    depth, settled = len(digests), False
    while not settled:
        settled = True
        for number, group in enumerate(groups):
            # A page that is missing for one depth is missing for every depth down to its own.
            index, stop = group.first_kept(depth), group.kept(depth).stop
            while index < min(stop, depth):
                if has(node_key(digests[index], number)):
                    index += 1
                else:
                    depth, index, settled = index, group.first_kept(index), False
    return depth


class Node(msgspec.Struct, array_like=True):
    parent: bytes | None
    # Each page with this content, and how many sequences hold it. Sequences that computed the same page at the same
    # time keep their own, since nothing is copied or moved. An idle node has one page, which nobody holds.
    copies: dict[int, int]
    lasting: bool = False  # It has been of use, or is likely to be, so only eviction removes it.
    usage: Usage = msgspec.field(default_factory=Usage)


class PrefixTree(msgspec.Struct):
    nodes: dict[bytes, Node] = {}
    idle: dict[bytes, int] = {}  # The nodes that nobody holds, and their pages.
    lineup: Lineup = msgspec.field(default_factory=Lineup)  # The same nodes.
    retention: Retention = msgspec.field(default_factory=Retention)
    changes: list[bytes] = []  # The keys that have come or gone in this turn.

    def page(self, key: bytes) -> int:
        return next(iter(self.nodes[key].copies))

    def hold(self, parent: bytes | None, key: bytes, page: int, *, lasting: bool, priority: int = 0) -> list[int]:
        """Hold a page, which may be new to the tree. Returns the idle page, if any, that it makes needless."""
        if (node := self.nodes.get(key)) is None:
            node = self.nodes[key] = Node(parent, {})
            self.changes.append(key)
        node.lasting |= lasting
        node.usage.add(priority)
        self.lineup.discard(key)
        displaced = self.idle.pop(key, page)
        node.copies[page] = node.copies.get(page, 0) + 1
        if displaced == page:
            return []
        del node.copies[displaced]
        return [displaced]

    def let_go(self, key: bytes, page: int) -> list[int]:
        """Returns the page if that frees it. The last copy stays, idle."""
        copies = self.nodes[key].copies
        copies[page] -= 1
        if copies[page]:
            return []
        if len(copies) == 1:
            self.idle[key] = page
            self.lineup.add(key, self.nodes[key].usage, retained=key in self.retention.keepers)
            return []
        del copies[page]
        return [page]

    def retain(self, interest: Interest, wishes: Sequence[tuple[bytes, int]]) -> None:
        for key in self.retention.renew(interest, wishes):
            self.lineup.retain(key, retained=key in self.retention.keepers)

    def evict(self) -> int:
        """Remove the node that `lineup.first()` names. Returns its page."""
        return self._remove(self.lineup.pop())

    def forget(self, key: bytes) -> list[int]:
        """Remove a node if it is idle and isn't lasting. Returns its page."""
        return [self._remove(key)] if key in self.idle and not self.nodes[key].lasting else []

    def prune(self, keys: Iterable[bytes]) -> list[int]:
        """Remove those of these nodes that are idle, and all below them. Returns their pages."""
        children: dict[bytes | None, list[bytes]] = {}
        for key in self.idle:
            children.setdefault(self.nodes[key].parent, []).append(key)
        doomed, pages = list(keys), []
        while doomed:
            if (key := doomed.pop()) in self.idle:
                pages.append(self._remove(key))
                doomed += children.get(key, ())
        return pages

    def audit_order(self, groups: Collection[int]) -> None:
        """Check that these groups, which need a whole path, are evicted from the tips."""
        evicted: set[bytes] = set()
        for key in self.lineup:
            if key[-1] in groups and (parent := self.nodes[key].parent):
                assert parent in self.nodes and parent not in evicted, "a parent would go first"
            evicted.add(key)

    def _remove(self, key: bytes) -> int:
        del self.nodes[key]
        self.changes.append(key)
        self.lineup.discard(key)
        return self.idle.pop(key)
