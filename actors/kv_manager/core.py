"""The KV manager. Every page is free, leased to the scheduler, or in the prefix tree."""

from collections import Counter
from typing import Self

import msgspec

from greenroom.actors.kv_manager.tree import PrefixTree, page_keys, root_key
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.messages.cast import Actor
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.pages import Commit, Grant, Holdings, Match, Matched, Release, Want
from greenroom.messages.steps import Pages
from greenroom.messages.wire import CoreMessage


class Path(msgspec.Struct):
    """One sequence's way down the tree, in one cache group."""

    root: bytes
    keys: list[bytes] = []
    pages: list[int] = []


class Holder(msgspec.Struct):
    paths: list[Path]
    claims: list[bytes] = []  # Pages of its known tokens that it is going to compute.


class Parked(msgspec.Struct):
    """A Match that waits for another sequence to compute a prefix that they share."""

    match: Match
    keys: list[list[bytes]]
    awaited: bytes = b""


class KvState(msgspec.Struct):
    generation: int = 0
    tree: PrefixTree = msgspec.field(default_factory=PrefixTree)
    holders: dict[str, Holder] = {}
    parked: dict[str, Parked] = {}
    claimants: dict[bytes, str] = {}
    leased: set[int] = set()
    free: list[int] = []
    # Pages from here up are free too. They go last, because the arena commits memory as pages are first written.
    untouched: int = 0


class KvManager(Core[KvState]):
    actor = Actor.KV_MANAGER

    def __init__(self, plan: Plan, board: Board) -> None:
        super().__init__(plan, board, KvState())
        self._groups = range(len(plan.model.cache_groups))

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        return cls(plan, board)

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Commit():
                self._commit(message)
            case Want():
                self._grant(message.count)
            case Match():
                # The last known token is always computed again, since its logits aren't cached.
                self._try_match(Parked(message, self._keys(message.tokens[:-1], message.salt)))
            case Release():
                self._release(message.id, spoiled=message.spoiled)
            case Holdings():
                self._adopt(message)

    def settle(self) -> None:
        for parked in list(self.state.parked.values()):
            if parked.awaited not in self.state.claimants:
                del self.state.parked[parked.match.id]
                self._try_match(parked)

    def queue_depth(self) -> int:
        return len(self.state.holders) + len(self.state.parked)

    def audit(self) -> None:
        """Check that every page has one owner, and that the tree agrees with its holders."""
        state, tree = self.state, self.state.tree
        cached = [page for node in tree.nodes.values() for page in node.copies]
        assert sorted([*state.free, *state.leased, *cached]) == list(range(state.untouched)), "a page has no one owner"
        assert state.untouched <= self.plan.kv_pages
        paths = [path for holder in state.holders.values() for path in holder.paths]
        held = Counter(pair for path in paths for pair in zip(path.keys, path.pages, strict=True))
        counted = {(key, page): n for key, node in tree.nodes.items() for page, n in node.copies.items() if n}
        assert held == counted, "the tree miscounts its holders"
        assert tree.idle.keys() == tree.nodes.keys() - {key for key, _ in held}
        evicted: set[bytes] = set()
        for key in tree.idle:
            parent = tree.nodes[key].parent
            assert parent is None or (parent in tree.nodes and parent not in evicted), "a parent would go first"
            evicted.add(key)
        assert set(state.claimants.values()) <= state.holders.keys()

    def _keys(self, tokens: tuple[int, ...], salt: str) -> list[list[bytes]]:
        return [page_keys(root_key(group, salt), tokens) for group in self._groups]

    def _try_match(self, request: Parked) -> None:
        state, match = self.state, request.match
        depth = min(state.tree.depth(keys) for keys in request.keys)  # Every group must be able to resume there.
        missing = request.keys[0][depth:]
        if missing and missing[0] in state.claimants:
            request.awaited = missing[0]
            state.parked[match.id] = request
            return
        pages = tuple(tuple(state.tree.page(key) for key in keys[:depth]) for keys in request.keys)
        self._add_holder(match.id, match.salt, request.keys, pages)
        self.send(Actor.SCHEDULER, Matched(match.id, match.admission, pages))

    def _add_holder(self, holder_id: str, salt: str, keys: list[list[bytes]], pages: Pages) -> None:
        claims = [key for key in keys[0][len(pages[0]) :] if key not in self.state.claimants]
        self.state.claimants.update(dict.fromkeys(claims, holder_id))
        self.state.holders[holder_id] = holder = Holder([Path(root_key(group, salt)) for group in self._groups], claims)
        for path, group_keys, group_pages in zip(holder.paths, keys, pages, strict=True):
            self._extend(path, group_keys, group_pages)

    def _extend(self, path: Path, keys: list[bytes], pages: tuple[int, ...]) -> None:
        for key, page in zip(keys, pages, strict=False):
            self.state.free += self.state.tree.hold(path.keys[-1] if path.keys else None, key, page)
            path.keys.append(key)
            path.pages.append(page)

    def _commit(self, commit: Commit) -> None:
        for path, pages in zip(self.state.holders[commit.id].paths, commit.pages, strict=True):
            keys = page_keys(path.keys[-1] if path.keys else path.root, commit.tokens)
            self.state.leased.difference_update(pages)
            self._extend(path, keys, pages)
            self._withdraw_claims(commit.id, keys)

    def _withdraw_claims(self, holder_id: str, keys: list[bytes]) -> None:
        for key in keys:
            if self.state.claimants.get(key) == holder_id:
                del self.state.claimants[key]

    def _release(self, holder_id: str, *, spoiled: bool = False) -> None:
        state = self.state
        if state.parked.pop(holder_id, None):
            return
        holder = state.holders.pop(holder_id)
        self._withdraw_claims(holder_id, holder.claims)
        for depth in reversed(range(len(holder.paths[0].keys))):
            for path in holder.paths:
                state.free += state.tree.let_go(path.keys[depth], path.pages[depth])
        if spoiled:
            state.free += state.tree.prune(key for path in holder.paths for key in path.keys)

    def _grant(self, count: int) -> None:
        state = self.state
        pages = [state.free.pop() for _ in range(min(count, len(state.free)))]
        fresh = range(state.untouched, min(state.untouched + count - len(pages), self.plan.kv_pages))
        state.untouched += len(fresh)
        pages += fresh
        while len(pages) < count and state.tree.idle:
            pages.append(state.tree.evict())
        state.leased.update(pages)
        self.send(Actor.SCHEDULER, Grant(state.generation, tuple(pages)))

    def _adopt(self, holdings: Holdings) -> None:
        """Start from what the scheduler says that it holds. A predecessor's full pages stay cached."""
        if holdings.generation != self.state.generation:
            self.state = KvState(holdings.generation)
        state = self.state
        for holder_id in [*state.parked, *state.holders]:
            self._release(holder_id)
        for holding in holdings.sequences:
            self._add_holder(holding.id, holding.salt, self._keys(holding.tokens, holding.salt), holding.pages)
        state.leased = set(holdings.leased)
        taken = state.leased.union(page for node in state.tree.nodes.values() for page in node.copies)
        state.untouched = max(taken, default=-1) + 1
        state.free = [page for page in reversed(range(state.untouched)) if page not in taken]
