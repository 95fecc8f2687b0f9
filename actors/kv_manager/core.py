"""The KV manager. To it a checkpoint of recurrent state is one more page, from a pool of its own."""

from typing import Self

import msgspec
from msgspec.structs import replace

from greenroom.actors.kv_manager.cache import PrefixCache
from greenroom.actors.kv_manager.fronts import Fronts
from greenroom.actors.kv_manager.herald import Herald, HeraldState
from greenroom.actors.kv_manager.holders import Holders, HoldersState
from greenroom.actors.kv_manager.lookout import Lookout, LookoutState
from greenroom.actors.kv_manager.publisher import endpoints_of, require_free
from greenroom.actors.kv_manager.stock import Stock
from greenroom.actors.kv_manager.tiers import Tiers, TiersState
from greenroom.actors.kv_manager.tree import matchable_digests, page_digests, root_digest
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Front, Outside, StartError, Submit
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.control import Setup
from greenroom.messages.handoff import Borrow, Fetched, Moored, Returned
from greenroom.messages.kv_events import Subscribed
from greenroom.messages.model import Pool
from greenroom.messages.pages import Commit, Grant, Holding, Holdings, Match, Matched, Release, Unwatch, Want, Watch
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Census
from greenroom.messages.tiers import Copied, Filed, Overdue, Tallies
from greenroom.messages.wire import CoreMessage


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
    holders: HoldersState = msgspec.field(default_factory=HoldersState)
    lookout: LookoutState = msgspec.field(default_factory=LookoutState)
    herald: HeraldState = msgspec.field(default_factory=HeraldState)
    parked: dict[str, Parked] = {}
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
                self._holders.commit(message)
            case Want():
                self._grant(message)
            case Match():
                self._lookout.unwatch(message.id)
                self._try_match(Parked(message, matchable_digests(message.salt, message.tokens)))
            case Watch():
                for warmth in self._lookout.watch(message):
                    self.send(Actor.SCHEDULER, warmth)
            case Unwatch():
                self._lookout.unwatch(message.id)
            case Release() if message.id in self.state.parked:
                self._drop_match(message.id)
            case Release():
                self._holders.release(message.id, spoiled=message.spoiled)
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
        self._answer_questions()
        self._tiers.advance(self.state.holders.by_id)
        changes = self._cache.take_changes()
        for warmth in self._lookout.news(changes):
            self.send(Actor.SCHEDULER, warmth)
        for batch in self._herald.news(changes) if self._herald else ():
            self.send(Outside.CLIENT, batch)

    def queue_depth(self) -> int:
        return len(self.state.holders.by_id) + len(self.state.parked) + self._tiers.saver.is_busy

    def restored(self) -> None:
        self._open_parts()

    def audit(self) -> None:
        """Check that every page and slot has one owner, and that the trees agree with their holders."""
        self._cache.audit([*self._holders.audit(), *self._tiers.restorer.held()])
        assert self.state.tiers.restorer.restores.keys() <= self.state.parked.keys()
        self._tiers.audit()

    def _open_parts(self) -> None:
        state = self.state
        self._cache = PrefixCache(self.plan.model.cache_groups, state.stocks)
        self._tiers = Tiers(state.tiers, self.plan, self._cache, self.send)
        self._herald = Herald(state.herald, self._cache, names_last=self._names_last) if self._publishes else None
        self._holders = Holders(state.holders, self._cache, self._tiers, self._herald)
        self._lookout = Lookout(state.lookout, self._cache)

    def _tell_address(self, told: Roster) -> None:
        for gateway in self.roster.epochs(Actor.GATEWAY):
            if self.state.moored and gateway not in told.epochs(Actor.GATEWAY):
                self.send(Actor.GATEWAY, self.state.moored, gateway)

    def _grant(self, want: Want) -> None:
        if not (pages := self._tiers.lease(want.pool, want.count)) and self._tiers.holds_any(want.pool):
            self.state.wants.append(want)
        else:
            self.send(Actor.SCHEDULER, Grant(self.state.generation, pages, want.pool))

    def _try_match(self, request: Parked) -> None:
        match, digests, restorer = request.match, request.digests, self._tiers.restorer
        depth = self._cache.resumable_depth(digests)
        if depth < len(digests) and self.plan.tiering and not request.restored:
            request.restored = True
            restorer.begin(match.id, digests, depth, match.interest)
            if restorer.is_restoring(match.id):
                self.state.parked[match.id] = request
                return
        restorer.end(match.id)
        if awaited := self._holders.deepest_claim(digests[depth:]):
            request.awaited = awaited
            self.state.parked[match.id] = request
            return
        pages = self._cache.tables(digests[:depth])
        holder = self._holders.add(Holding(match.id, match.tokens, match.salt, pages, match.interest), digests)
        self.send(Actor.SCHEDULER, Matched(match.id, match.admission, pages, holder.trail.stops))

    def _answer_questions(self) -> None:
        """Those that had to wait, if they no longer do."""
        state, restorer = self.state, self._tiers.restorer
        if state.wants:  # Once they are matched, it is for the scheduler to say who keeps their pages.
            restorer.stop_all()
        restorer.advance()
        for match_id, parked in list(state.parked.items()):
            if parked.awaited not in state.holders.claimants and not restorer.is_restoring(match_id):
                del state.parked[match_id]
                self._try_match(parked)
        wants, state.wants = state.wants, []
        for want in wants:
            self._grant(want)

    def _drop_match(self, match_id: str) -> None:
        del self.state.parked[match_id]
        self._tiers.restorer.end(match_id)

    def _drop_questions(self) -> None:
        for match_id in list(self.state.parked):
            self._drop_match(match_id)
        self._lookout.unwatch_all()
        self.state.wants = []

    def _adopt(self, holdings: Holdings) -> None:
        """Start from what the scheduler says that it holds. A predecessor's full pages stay cached."""
        self._drop_questions()
        for holder_id in list(self.state.holders.by_id):
            self._holders.release(holder_id)
        if holdings.generation != self.state.generation:
            fresh = KvState.empty(self.plan, holdings.generation)
            self.state = replace(fresh, tiers=self.state.tiers, moored=self.state.moored)
            self._open_parts()
        for holding in holdings.sequences:
            self._holders.add(holding, page_digests(root_digest(holding.salt), holding.tokens))
        for pool, stock in zip(Pool, self.state.stocks, strict=True):
            stock.adopt([*holdings.leased[pool], *self._tiers.restorer.leased(pool)])
        if self.plan.tiering and holdings.generation == self.roster.generation:
            self._tiers.fence()
