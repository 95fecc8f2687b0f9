"""The KV manager. To it a checkpoint of recurrent state is one more page, from a pool of its own."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from greenroom.actors.kv_manager.checkpoints import Surveyor, Trail
from greenroom.actors.kv_manager.fronts import Fronts
from greenroom.actors.kv_manager.herald import Herald, HeraldState
from greenroom.actors.kv_manager.lookout import Lookout
from greenroom.actors.kv_manager.publisher import endpoints_of, require_free
from greenroom.actors.kv_manager.retention import lifetimes
from greenroom.actors.kv_manager.stock import Stock
from greenroom.actors.kv_manager.tiers import Tiers, TiersState
from greenroom.actors.kv_manager.tree import node_key, page_digests, resumable_depth, root_digest
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Front, Outside, StartError, Submit
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.handoff import Borrow, Fetched, Moored, Returned
from greenroom.messages.kv_events import Subscribed
from greenroom.messages.model import NO_PAGE, Pool
from greenroom.messages.pages import Commit, Grant, Holdings, Interest, Match, Matched, Release, Unwatch, Want, Watch
from greenroom.messages.requests import Census
from greenroom.messages.steps import Pages
from greenroom.messages.tiers import Copied, Filed, Overdue, Tallies
from greenroom.messages.wire import CoreMessage


class Holder(msgspec.Struct):
    """One sequence's way down the tree."""

    root: bytes
    tables: list[list[int]]  # What it holds at each depth, for each cache group.
    trail: Trail
    claims: list[bytes]  # The places in its known tokens that it is going to make fit to start from.
    interest: Interest
    digests: list[bytes] = []


class Parked(msgspec.Struct):
    """A Match that waits for another sequence to compute a prefix that they share, or for pages from a lower tier."""

    match: Match
    digests: list[bytes]
    awaited: bytes = b""
    restored: bool = False  # The lower tiers have had their turn.


class KvState(msgspec.Struct):
    stocks: list[Stock]  # For each pool.
    tiers: TiersState
    generation: int = 0
    surveyor: Surveyor = msgspec.field(default_factory=Surveyor)
    lookout: Lookout = msgspec.field(default_factory=Lookout)
    herald: HeraldState = msgspec.field(default_factory=HeraldState)
    holders: dict[str, Holder] = {}
    parked: dict[str, Parked] = {}
    claimants: dict[bytes, str] = {}
    wants: list[Want] = []  # They wait for restores to give up their pages.
    moored: Moored | None = None

    @classmethod
    def empty(cls, plan: Plan, generation: int = 0) -> Self:
        return cls([Stock.empty(plan, capacity) for capacity in plan.pool_sizes], TiersState.empty(plan), generation)


class KvManager(Core[KvState]):
    actor = Actor.KV_MANAGER

    def __init__(self, plan: Plan, board: Board, *, publishes: bool = False, names_last: bool = True) -> None:
        super().__init__(plan, board, KvState.empty(plan))
        self._publishes = publishes
        self._names_last = names_last
        self._groups = plan.model.cache_groups
        self._has_state = self._groups[-1].pool is Pool.SLOTS
        # A group that keeps its whole path shows best how much of a prompt is cached.
        self._telltale = min(range(len(self._groups)), key=lambda number: self._groups[number].first_kept(1 << 30))
        self._open_parts()

    @classmethod
    def preload(cls, setup: Setup) -> None:
        for endpoint in endpoints_of(setup) if setup.plan is None else ():  # Later, the ports are this cast's own.
            require_free(endpoint)

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        publishes, short_tokens = bool(endpoints_of(setup)), plan.model.short_rope_tokens
        if publishes and short_tokens and plan.context_tokens > short_tokens:
            raise StartError(
                f"--kv-events-config: the KV of {plan.model.architecture} depends on how long a request may grow, "
                f"which no event can say: lower --max-model-len to {short_tokens}"
            )
        return cls(plan, board, publishes=publishes, names_last=not setup.options.lora_folder)

    def front(self, setup: Setup, submit: Submit) -> Front | None:
        return Fronts(setup, self.plan, submit) or None

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Commit():
                self._commit(message)
            case Want():
                self._grant(message)
            case Match():
                self.state.lookout.unwatch(message.id)
                # The last known token is always computed again, since its logits aren't cached.
                self._try_match(Parked(message, page_digests(root_digest(message.salt), message.tokens[:-1])))
            case Watch():
                self._watch(message)
            case Unwatch():
                self.state.lookout.unwatch(message.id)
            case Release():
                self._release(message.id, spoiled=message.spoiled)
            case Holdings():
                self._adopt(message)
            case Copied() | Filed() | Overdue() | Fetched() | Borrow() | Returned():
                self._tiers.receive(message)
            case Moored():
                self.state.moored = message
                self._tell_address(Roster())
            case Subscribed() if self._herald:
                self._herald.recite()
            case Census():
                self.send(Actor.GATEWAY, Tallies(tuple(self._tiers.tallies())), message.gateway)

    def recast(self, before: Roster) -> None:
        self._tiers.recast(before, self.roster)
        if self.roster.replaced(before, Actor.SCHEDULER):  # It would take the answers for those to its own questions.
            self._drop_questions()
        self._tell_address(before)

    def settle(self) -> None:
        state, restorer = self.state, self._tiers.restorer
        if state.wants:  # Once they are matched, it is for the scheduler to say who keeps their pages.
            restorer.stop_all()
        restorer.advance()
        for match_id, parked in list(state.parked.items()):
            if parked.awaited not in state.claimants and not restorer.is_restoring(match_id):
                del state.parked[match_id]
                self._try_match(parked)
        wants, state.wants = state.wants, []
        for want in wants:
            self._grant(want)
        self._tiers.lender.advance(state.holders)
        self._tiers.saver.advance()
        self._tiers.lender.advance(state.holders)  # The saver may have given up on a page.
        for warmth in self.state.lookout.news(self.state.stocks[self._groups[self._telltale].pool].tree):
            self.send(Actor.SCHEDULER, warmth)
        if self._herald:
            self._publish(self._herald)
        for stock in self.state.stocks:
            stock.tree.changes.clear()

    def queue_depth(self) -> int:
        return len(self.state.holders) + len(self.state.parked) + self._tiers.saver.is_busy

    def restored(self) -> None:
        self._open_parts()

    def audit(self) -> None:
        """Check that every page and slot has one owner, and that the trees agree with their holders."""
        state = self.state
        held: list[Counter[tuple[bytes, int]]] = [Counter() for _ in Pool]
        for holder in state.holders.values():
            for number, (group, table) in enumerate(zip(self._groups, holder.tables, strict=True)):
                kept = [index for index, page in enumerate(table) if page != NO_PAGE]
                assert kept == list(group.kept(len(holder.digests))), "a holder keeps the wrong pages"
                held[group.pool].update((node_key(holder.digests[index], number), table[index]) for index in kept)
        for key, page in self._tiers.restorer.held():
            held[self._groups[key[-1]].pool][key, page] += 1
        for stock, counts in zip(state.stocks, held, strict=True):
            stock.audit(counts)
        from_the_root = {number for number, group in enumerate(self._groups) if not (group.window or group.start)}
        state.stocks[Pool.PAGES].tree.audit_order(from_the_root)
        assert set(state.claimants.values()) <= state.holders.keys()
        assert state.tiers.restorer.restores.keys() <= state.parked.keys()
        self._tiers.audit()

    def _open_parts(self) -> None:
        self._tiers = Tiers(self.state.tiers, self.plan, self.state.stocks, self.send)
        herald = Herald(self.state.herald, self._groups, self._has, names_last=self._names_last)
        self._herald = herald if self._publishes else None

    def _tell_address(self, told: Roster) -> None:
        for gateway in self.roster.epochs(Actor.GATEWAY):
            if self.state.moored and gateway not in told.epochs(Actor.GATEWAY):
                self.send(Actor.GATEWAY, self.state.moored, gateway)

    def _has(self, key: bytes) -> bool:
        return key in self.state.stocks[self._groups[key[-1]].pool].tree.nodes

    def _publish(self, herald: Herald) -> None:
        for stock in self.state.stocks:
            for key in stock.tree.changes:
                herald.changed(key)
        for batch in herald.news():
            self.send(Outside.CLIENT, batch)

    def _grant(self, want: Want) -> None:
        if not (pages := self._tiers.lease(want.pool, want.count)) and self._tiers.holds_any(want.pool):
            self.state.wants.append(want)
        else:
            self.send(Actor.SCHEDULER, Grant(self.state.generation, pages, want.pool))

    def _watch(self, watch: Watch) -> None:
        digests = page_digests(root_digest(watch.salt), watch.tokens[:-1])
        keys = [node_key(digest, self._telltale) for digest in digests]
        tree = self.state.stocks[self._groups[self._telltale].pool].tree
        for warmth in self.state.lookout.watch(watch.id, keys, self._resumable_depth(digests), tree):
            self.send(Actor.SCHEDULER, warmth)

    def _try_match(self, request: Parked) -> None:
        state, match, digests = self.state, request.match, request.digests
        depth, restorer = self._resumable_depth(digests), self._tiers.restorer
        if depth < len(digests) and self.plan.tiering and not request.restored:
            request.restored = True
            restorer.begin(match.id, digests, depth, match.interest)
            if restorer.is_restoring(match.id):
                state.parked[match.id] = request
                return
        restorer.end(match.id)
        if awaited := next((digest for digest in reversed(digests[depth:]) if digest in state.claimants), None):
            request.awaited = awaited
            state.parked[match.id] = request
            return
        pages = tuple(self._cached_table(number, digests[:depth]) for number in range(len(self._groups)))
        holder = self._add_holder(match.id, match.salt, match.tokens, digests, pages, match.interest)
        self.send(Actor.SCHEDULER, Matched(match.id, match.admission, pages, holder.trail.stops))

    def _resumable_depth(self, digests: list[bytes]) -> int:
        nodes = [self.state.stocks[group.pool].tree.nodes for group in self._groups]
        return resumable_depth(self._groups, digests, lambda key: key in nodes[key[-1]])

    def _cached_table(self, number: int, digests: list[bytes]) -> tuple[int, ...]:
        group = self._groups[number]
        tree, kept = self.state.stocks[group.pool].tree, group.kept(len(digests))
        return tuple([tree.page(node_key(x, number)) if index in kept else NO_PAGE for index, x in enumerate(digests)])

    def _add_holder(
        self, holder_id: str, salt: str, tokens: Sequence[int], digests: list[bytes], pages: Pages, interest: Interest
    ) -> Holder:
        state, depth = self.state, len(pages[0])
        trail, coming = Trail(), digests[depth:]
        if self._has_state:
            trail = state.surveyor.plan(digests, len(tokens), depth, interest.marks)
            coming = [digests[stop - 1] for stop in trail.stops]
        claims = [digest for digest in coming if digest not in state.claimants]
        state.claimants.update(dict.fromkeys(claims, holder_id))
        holder = Holder(root_digest(salt), [[] for _ in self._groups], trail, claims, interest)
        state.holders[holder_id] = holder
        self._retain(interest, digests, depth)
        self._extend(holder, digests[:depth], tokens, pages, lasting=True)
        return holder

    def _retain(self, interest: Interest, digests: list[bytes], depth: int) -> None:
        for pool, stock in zip(Pool, self.state.stocks, strict=True):
            if interest.marks or stock.tree.retention.keepers:
                wishes = [
                    (index, number, ttl_s)
                    for number, group in enumerate(self._groups)
                    if group.pool is pool
                    for index, ttl_s in lifetimes(interest, group, depth, len(digests)).items()
                ]
                wishes.sort(reverse=True)
                stock.tree.retain(interest, [(node_key(digests[at], number), ttl_s) for at, number, ttl_s in wishes])

    def _commit(self, commit: Commit) -> None:
        holder = self.state.holders[commit.id]
        before = len(holder.digests)
        digests = page_digests(holder.digests[-1] if before else holder.root, commit.tokens)
        depth = before + len(digests)
        lasting = holder.trail.lasts(depth)
        self._extend(holder, digests, commit.tokens, commit.pages, lasting=lasting)
        self._withdraw_claims(commit.id, digests)
        if self.plan.tiering.saves:  # A checkpoint that won't last is saved only if its sequence ends there.
            self._tiers.saver.filled(self._keys(digests, len(self._groups) - (self._has_state and not lasting)))
        for number, group in enumerate(self._groups):
            self.state.stocks[group.pool].leased.difference_update(commit.pages[number])
            for index in range(group.first_kept(before), group.first_kept(depth)):
                self._let_go(holder, number, index)
        if self._has_state and (needless := holder.trail.add(depth)):
            slots = self.state.stocks[Pool.SLOTS]
            slots.free += slots.tree.forget(node_key(holder.digests[needless - 1], len(self._groups) - 1))

    def _extend(
        self, holder: Holder, digests: list[bytes], tokens: Sequence[int], pages: Pages, *, lasting: bool
    ) -> None:
        parents, priority = [holder.digests[-1] if holder.digests else None, *digests], holder.interest.priority
        for number, group in enumerate(self._groups):
            stock = self.state.stocks[group.pool]
            for parent, digest, page in zip(parents, digests, pages[number], strict=False):
                if page != NO_PAGE:
                    parent_key, key = parent and node_key(parent, number), node_key(digest, number)
                    stock.free += stock.tree.hold(parent_key, key, page, lasting=lasting, priority=priority)
            holder.tables[number] += pages[number]
        holder.digests += digests
        if self._herald:
            self._herald.extended(parents[0], digests, tokens, holder.interest)

    def _let_go(self, holder: Holder, number: int, index: int) -> None:
        table, stock = holder.tables[number], self.state.stocks[self._groups[number].pool]
        if table[index] != NO_PAGE:
            stock.free += stock.tree.let_go(node_key(holder.digests[index], number), table[index])
            table[index] = NO_PAGE

    def _keys(self, digests: list[bytes], groups: int) -> list[bytes]:
        return [node_key(digest, number) for digest in digests for number in range(groups)]

    def _withdraw_claims(self, holder_id: str, digests: list[bytes]) -> None:
        for digest in digests:
            if self.state.claimants.get(digest) == holder_id:
                del self.state.claimants[digest]

    def _release(self, holder_id: str, *, spoiled: bool = False) -> None:
        state, numbers = self.state, range(len(self._groups))
        if state.parked.pop(holder_id, None):
            self._tiers.restorer.end(holder_id)
            return
        holder = state.holders.pop(holder_id)
        self._withdraw_claims(holder_id, holder.claims)
        for index in reversed(range(len(holder.digests))):
            for number in numbers:
                self._let_go(holder, number, index)
        if spoiled:
            keys = self._keys(holder.digests, len(numbers))
            for stock in state.stocks:
                stock.free += stock.tree.prune(keys)
            self._tiers.saver.spoil(keys)
        elif self.plan.tiering.saves:
            keeps_s = {
                node_key(holder.digests[index], number): ttl_s
                for number, group in enumerate(self._groups)
                for index, ttl_s in lifetimes(holder.interest, group, 0, len(holder.digests)).items()
            }
            self._tiers.saver.used(self._keys(holder.digests, len(numbers)), keeps_s)

    def _drop_questions(self) -> None:
        for match_id in list(self.state.parked):
            self._release(match_id)
        self.state.lookout, self.state.wants = Lookout(), []

    def _adopt(self, holdings: Holdings) -> None:
        """Start from what the scheduler says that it holds. A predecessor's full pages stay cached."""
        self._drop_questions()
        for holder_id in list(self.state.holders):
            self._release(holder_id)
        if holdings.generation != self.state.generation:
            fresh = KvState.empty(self.plan, holdings.generation)
            self.state = replace(fresh, tiers=self.state.tiers, moored=self.state.moored)
            self._open_parts()
        state = self.state
        for holding in holdings.sequences:
            digests = page_digests(root_digest(holding.salt), holding.tokens)
            self._add_holder(holding.id, holding.salt, holding.tokens, digests, holding.pages, holding.interest)
        for pool, stock in zip(Pool, state.stocks, strict=True):
            stock.adopt([*holdings.leased[pool], *self._tiers.restorer.leased(pool)])
        if self.plan.tiering and holdings.generation == self.roster.generation:
            self._tiers.fence()
