"""The prefix cache: a radix tree with one page of tokens on each edge.

A node's key is a digest of its parent's key and its own tokens, so it stands for all that shaped its KV, and a
dictionary finds it with no walk from the root.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

import msgspec

from greenroom.messages.model import PAGE_TOKENS

_KEY_BYTES = 16


def root_key(group: int, salt: str) -> bytes:
    return blake2b(f"{group}:{salt}".encode(), digest_size=_KEY_BYTES, person=b"root").digest()


def page_keys(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The keys of the full pages that these tokens make below `parent`."""
    keys = []
    for stop in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        edge = array("I", tokens[stop - PAGE_TOKENS : stop]).tobytes()
        keys.append(parent := blake2b(parent + edge, digest_size=_KEY_BYTES).digest())
    return keys


class Node(msgspec.Struct, array_like=True):
    parent: bytes | None
    # Each page with this content, and how many sequences hold it. Sequences that computed the same page at the same
    # time keep their own, since nothing is copied or moved. An idle node has one page, which nobody holds.
    copies: dict[int, int]


class PrefixTree(msgspec.Struct):
    nodes: dict[bytes, Node] = {}
    # Idle nodes and their pages, least recently used first. A sequence holds its whole path and lets go from the
    # tip, so a child always comes before its parent, and the first node is a leaf.
    idle: dict[bytes, int] = {}

    def __post_init__(self) -> None:
        self.idle = OrderedDict(self.idle)  # A plain dict gets slow at finding its first key as keys are deleted.

    def depth(self, keys: Sequence[bytes]) -> int:
        """How many of these keys, from the first, are cached."""
        return next((index for index, key in enumerate(keys) if key not in self.nodes), len(keys))

    def page(self, key: bytes) -> int:
        return next(iter(self.nodes[key].copies))

    def hold(self, parent: bytes | None, key: bytes, page: int) -> list[int]:
        """Hold a page, which may be new to the tree. Returns the idle page, if any, that it makes needless."""
        node = self.nodes.setdefault(key, Node(parent, {}))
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
            return []
        del copies[page]
        return [page]

    def evict(self) -> int:
        return self._remove(next(iter(self.idle)))

    def prune(self, keys: Iterable[bytes]) -> list[int]:
        """Remove those of these nodes that are idle, and all below them. Returns their pages."""
        doomed = {key for key in keys if key in self.idle}
        pages = []
        for key in reversed(list(self.idle)):
            if key in doomed or self.nodes[key].parent in doomed:
                doomed.add(key)
                pages.append(self._remove(key))
        return pages

    def _remove(self, key: bytes) -> int:
        del self.nodes[key]
        return self.idle.pop(key)
