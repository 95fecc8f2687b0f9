"""What routers are told of the prefix cache: a tree of blocks, from each of whose tips a request can start.

A router knows only tokens and an adapter's name, and follows a prompt down from the root. So it is told of one tree
for all the cache groups, and of no page that depends on anything else.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

import msgspec

from greenroom.actors.kv_manager.cache import PrefixCache
from greenroom.messages.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KvEvent, KvEvents
from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.pages import MEDIA_BIT, Interest

_MEDIUM = "GPU"  # vLLM's word for the device, whatever that is.
_BATCH_BLOCKS = 256  # So that a count of batches bounds a queue's bytes.


class Block(msgspec.Struct, array_like=True):
    parent: bytes | None
    depth: int  # 1 for a prompt's first page.
    tokens: bytes
    adapter: str
    children: list[bytes] = []


class HeraldState(msgspec.Struct):
    blocks: dict[bytes, Block] = {}  # By digest.
    unsent: list[KvEvent] = msgspec.field(default_factory=lambda: [AllBlocksCleared()])


class Herald:
    def __init__(self, state: HeraldState, cache: PrefixCache, *, names_last: bool) -> None:
        """`names_last` if an adapter's name always stands for the same weights."""
        self._state = state
        self._blocks = state.blocks
        self._cache = cache
        self._names_last = names_last

    def extended(self, parent: bytes | None, digests: list[bytes], tokens: Sequence[int], interest: Interest) -> None:
        """A sequence has gone on from `parent`. It holds all that it takes to start from where it now is."""
        if interest.private or (interest.adapter and not self._names_last) or (parent and parent not in self._blocks):
            return
        pages = (tokens[at : at + PAGE_TOKENS] for at in range(0, len(digests) * PAGE_TOKENS, PAGE_TOKENS))
        texts = list(takewhile(lambda page: max(page) < MEDIA_BIT, pages))
        if texts and len(texts) < len(digests):  # It holds nothing for the sake of the place where its text ends.
            path = self._path(parent)
            del texts[max(0, self._cache.resumable_depth(path + digests[: len(texts)]) - len(path)) :]
        added = []
        for digest, text in zip(digests, texts, strict=False):
            if digest not in self._blocks:
                self._add(parent, digest, text, interest.adapter)
                added.append(digest)
            parent = digest
        self._announce(added)

    def recite(self) -> None:
        self._state.unsent.append(AllBlocksCleared())
        self._announce(list(self._walk([digest for digest, block in self._blocks.items() if not block.parent])))

    def news(self, changes: list[bytes]) -> Iterator[KvEvents]:
        for key in changes:
            self._changed(key)
        events, self._state.unsent = self._state.unsent, []
        start = blocks = 0
        for stop, event in enumerate(events, 1):
            blocks += 0 if isinstance(event, AllBlocksCleared) else len(event.block_hashes)
            if blocks >= _BATCH_BLOCKS or stop == len(events):
                yield KvEvents(tuple(events[start:stop]))
                start, blocks = stop, 0

    def _changed(self, key: bytes) -> None:
        """A node has come or gone. The tips that needed it go back to the last place that can be started from."""
        digest, group = key[:-1], self._cache.groups[key[-1]]
        if digest not in self._blocks or self._cache.has(key):
            return
        depth = self._blocks[digest].depth
        for needy in list(self._walk([digest], lambda block: group.first_kept(block.depth) < depth)):
            if not self._blocks[needy].children:
                self._trim(needy)

    def _add(self, parent: bytes | None, digest: bytes, tokens: Sequence[int], adapter: str) -> None:
        block = self._blocks[digest] = Block(parent, 1, array("I", tokens).tobytes(), adapter)
        if parent:
            above = self._blocks[parent]
            above.children.append(digest)
            block.depth, block.adapter = above.depth + 1, above.adapter  # Two names may stand for the same weights.

    def _announce(self, digests: list[bytes]) -> None:
        runs: list[list[bytes]] = []
        for digest in digests:
            if not runs or self._blocks[digest].parent != runs[-1][-1] or len(runs[-1]) == _BATCH_BLOCKS:
                runs.append([])
            runs[-1].append(digest)
        for run in runs:
            first = self._blocks[run[0]]
            hashes, parent = tuple(map(_hash, run)), _hash(first.parent) if first.parent else None
            tokens = tuple(array("I", b"".join(self._blocks[digest].tokens for digest in run)))
            stored = BlockStored(hashes, parent, tokens, PAGE_TOKENS, None, _MEDIUM, first.adapter or None)
            self._state.unsent.append(stored)

    def _trim(self, tip: bytes) -> None:
        path, removed = self._path(tip), []
        depth = self._cache.resumable_depth(path)
        while len(path) > depth and not self._blocks[path[-1]].children:
            removed.append(digest := path.pop())
            if parent := self._blocks.pop(digest).parent:
                self._blocks[parent].children.remove(digest)
        if removed:
            self._state.unsent.append(BlockRemoved(tuple(map(_hash, removed)), _MEDIUM))

    def _path(self, digest: bytes | None) -> list[bytes]:
        path = []
        while digest:
            path.append(digest)
            digest = self._blocks[digest].parent
        return path[::-1]

    def _walk(self, pending: list[bytes], enters: Callable[[Block], bool] = lambda _: True) -> Iterator[bytes]:
        """Depth first."""
        while pending:
            if enters(block := self._blocks[digest := pending.pop()]):
                yield digest
                pending += block.children


def _hash(digest: bytes) -> int:
    return int.from_bytes(digest[-8:])
