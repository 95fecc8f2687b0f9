"""What each running sequence holds in the prefix cache, and what it is about to add."""

from collections.abc import Iterator, Sequence

import msgspec

from greenroom.actors.kv_manager.cache import PrefixCache
from greenroom.actors.kv_manager.checkpoints import Surveyor, Trail
from greenroom.actors.kv_manager.herald import Herald
from greenroom.actors.kv_manager.retention import lifetimes
from greenroom.actors.kv_manager.tiers import Tiers
from greenroom.actors.kv_manager.tree import node_key, page_digests, root_digest
from greenroom.messages.model import NO_PAGE, Pool
from greenroom.messages.pages import Commit, Holding, Interest
from greenroom.messages.steps import Pages


class Holder(msgspec.Struct):
    """One sequence's way down the tree."""

    root: bytes
    tables: list[list[int]]  # What it holds at each depth, for each cache group.
    trail: Trail
    claims: list[bytes]  # The places in its known tokens that it is going to make fit to start from.
    interest: Interest
    digests: list[bytes] = []


class HoldersState(msgspec.Struct):
    by_id: dict[str, Holder] = {}
    claimants: dict[bytes, str] = {}
    surveyor: Surveyor = msgspec.field(default_factory=Surveyor)


class Holders:
    def __init__(self, state: HoldersState, cache: PrefixCache, tiers: Tiers, herald: Herald | None) -> None:
        self._state = state
        self._cache = cache
        self._tiers = tiers
        self._herald = herald
        self._groups = cache.groups
        self._has_state = cache.groups[-1].pool is Pool.SLOTS

    def deepest_claim(self, digests: list[bytes]) -> bytes | None:
        return next((digest for digest in reversed(digests) if digest in self._state.claimants), None)

    def add(self, holding: Holding, digests: list[bytes]) -> Holder:
        """`digests` are of all its known tokens. It claims those that it has yet to compute."""
        state, depth, interest = self._state, len(holding.pages[0]), holding.interest
        trail, coming = Trail(), digests[depth:]
        if self._has_state:
            trail = state.surveyor.plan(digests, len(holding.tokens), depth, interest.marks)
            coming = [digests[stop - 1] for stop in trail.stops]
        claims = [digest for digest in coming if digest not in state.claimants]
        state.claimants.update(dict.fromkeys(claims, holding.id))
        holder = Holder(root_digest(holding.salt), [[] for _ in self._groups], trail, claims, interest)
        state.by_id[holding.id] = holder
        self._cache.retain(interest, digests, depth)
        self._extend(holder, digests[:depth], holding.tokens, holding.pages, lasting=True)
        return holder

    def commit(self, commit: Commit) -> None:
        holder, groups = self._state.by_id[commit.id], len(self._groups)
        before = len(holder.digests)
        digests = page_digests(holder.digests[-1] if before else holder.root, commit.tokens)
        depth = before + len(digests)
        lasting = holder.trail.lasts(depth)
        self._extend(holder, digests, commit.tokens, commit.pages, lasting=lasting)
        self._withdraw_claims(commit.id, digests)
        if self._tiers.saves:  # A checkpoint that won't last is saved only if its sequence ends there.
            self._tiers.saver.filled(_keys(digests, groups - (self._has_state and not lasting)))
        for number, group in enumerate(self._groups):
            for index in range(group.first_kept(before), group.first_kept(depth)):
                self._let_go(holder, number, index)
        if self._has_state and (needless := holder.trail.add(depth)):
            self._cache.forget(node_key(holder.digests[needless - 1], groups - 1))

    def release(self, holder_id: str, *, spoiled: bool = False) -> None:
        holder, groups = self._state.by_id.pop(holder_id), len(self._groups)
        self._withdraw_claims(holder_id, holder.claims)
        for index in reversed(range(len(holder.digests))):
            for number in range(groups):
                self._let_go(holder, number, index)
        if spoiled:
            self._cache.prune(keys := _keys(holder.digests, groups))
            self._tiers.saver.spoil(keys)
        elif self._tiers.saves:
            keeps_s = {
                node_key(holder.digests[index], number): ttl_s
                for number, group in enumerate(self._groups)
                for index, ttl_s in lifetimes(holder.interest, group, 0, len(holder.digests)).items()
            }
            self._tiers.saver.used(_keys(holder.digests, groups), keeps_s)

    def audit(self) -> Iterator[tuple[bytes, int]]:
        """Gives a key and its page for each hold."""
        assert set(self._state.claimants.values()) <= self._state.by_id.keys()
        for holder in self._state.by_id.values():
            for number, (group, table) in enumerate(zip(self._groups, holder.tables, strict=True)):
                kept = [index for index, page in enumerate(table) if page != NO_PAGE]
                assert kept == list(group.kept(len(holder.digests))), "a holder keeps the wrong pages"
                yield from ((node_key(holder.digests[index], number), table[index]) for index in kept)

    def _extend(
        self, holder: Holder, digests: list[bytes], tokens: Sequence[int], pages: Pages, *, lasting: bool
    ) -> None:
        parent = holder.digests[-1] if holder.digests else None
        self._cache.hold(parent, digests, pages, lasting=lasting, priority=holder.interest.priority)
        for table, added in zip(holder.tables, pages, strict=True):
            table.extend(added)
        holder.digests += digests
        if self._herald:
            self._herald.extended(parent, digests, tokens, holder.interest)

    def _let_go(self, holder: Holder, number: int, index: int) -> None:
        table = holder.tables[number]
        if table[index] != NO_PAGE:
            self._cache.let_go(node_key(holder.digests[index], number), table[index])
            table[index] = NO_PAGE

    def _withdraw_claims(self, holder_id: str, digests: list[bytes]) -> None:
        for digest in digests:
            if self._state.claimants.get(digest) == holder_id:
                del self._state.claimants[digest]


def _keys(digests: list[bytes], groups: int) -> list[bytes]:
    return [node_key(digest, number) for digest in digests for number in range(groups)]
