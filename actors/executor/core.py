"""The executor. It owns all that depends on the token just sampled, so no step waits for the scheduler.

A step is answered once it has landed, and later ones may be launched meanwhile. On one GPU, the tokens that it picks
reach the next step on the device. With stages they come back from the last one, and a step that uses them waits.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Self

import msgspec

from greenroom.actors.executor import arena, loader
from greenroom.actors.executor.adapters import Fetch, Slots, SlotsState, from_originals, from_store
from greenroom.actors.executor.chunks import Chunker
from greenroom.actors.executor.drafters.drafter import Drafter
from greenroom.actors.executor.drafters.registry import open_drafter
from greenroom.actors.executor.flights import Flight, Flights
from greenroom.actors.executor.follower import Follower
from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.leader import Leader
from greenroom.actors.executor.lockstep import Lockstep
from greenroom.actors.executor.masks import Masks
from greenroom.actors.executor.pacer import Pacer
from greenroom.actors.executor.passes import Model, Pass, launch
from greenroom.actors.executor.ranks import among_peers
from greenroom.actors.executor.report import Report
from greenroom.actors.executor.speculator import Speculator
from greenroom.actors.executor.steering import Guide, Steering
from greenroom.actors.executor.tables import Tabler, with_scratch
from greenroom.actors.runtime.album import Album
from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Front, Submit
from greenroom.actors.runtime.mover import Copier
from greenroom.actors.runtime.store import Store
from greenroom.kernels.devices import preload_device
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import NO_SEAT, Chunk
from greenroom.messages.adapters import Place
from greenroom.messages.backstage import Landed, Prepared, Slow, Timed
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.control import Setup, Snapshot
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Collect, Grammar, Join, Leave, Sampled, Step
from greenroom.messages.tiers import Copied, Copy
from greenroom.messages.wire import CoreMessage
from greenroom.models import registry
from greenroom.models.grammar import load_grammars


class ExecutorState(msgspec.Struct):
    free_seats: list[int]
    lanes: dict[str, Lane] = {}
    flights: list[Flight] = []  # Oldest first.
    adapters: SlotsState = msgspec.field(default_factory=SlotsState)
    tickets: int = 0
    pacer: Pacer = msgspec.field(default_factory=Pacer)


class Executor(Core[ExecutorState]):
    actor = Actor.EXECUTOR
    load = staticmethod(loader.load)
    among_peers = staticmethod(among_peers)

    def __init__(
        self,
        plan: Plan,
        board: Board,
        model: Model,
        make_guide: Callable[[Grammar], Guide],
        fetch: Fetch,
        drafter: Drafter | None = None,
        *,
        backstage: Backstage | None = None,
        cold_cache: bool = False,
    ) -> None:
        """With `cold_cache`, as in a replay, pages that are said to be filled are computed before they are used."""
        super().__init__(plan, board, ExecutorState(list(range(plan.seats))))
        self.backstage = backstage or Backstage()
        self.mover: Copier | None = None  # A replay has none, since it computes every page that it reads.
        self._model = model
        self._turn: Callable[[bool], AbstractContextManager[object]] = nullcontext
        self._make_guide = make_guide
        self._fetch = fetch
        self._drafter = drafter
        self._cold_cache = cold_cache
        self._tabler = Tabler(plan)
        self._steerings: dict[str, Steering] = {}
        self._open_parts()

    @classmethod
    def preload(cls, setup: Setup) -> None:
        registry.preload(Path(setup.folder), trust_code=setup.options.trust_remote_code)
        preload_device(setup.plan.device if setup.plan else setup.options.device)

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        runner, mover, peers = arena.open_rank(setup, plan, board)
        leader = Leader(runner, mover, peers, overlaps=plan.overlaps) if plan.layout.ranks > 1 else None
        fetch = partial(from_store, Store(Path(setup.run_folder)))
        executor = cls(plan, board, leader or runner, partial(_make_guide, plan), fetch, open_drafter(plan, runner))
        executor.mover = leader or mover
        if plan.layout.replicas > 1:
            executor._keep_in_step(peers, setup.options.hang_timeout)
        return executor

    @classmethod
    def build_follower(cls, setup: Setup, plan: Plan, board: Board) -> Follower:
        """What each of a cast's ranks but the first runs, in place of a core."""
        return Follower(*arena.open_rank(setup, plan, board), board, overlaps=plan.overlaps)

    @classmethod
    def build_for_replay(cls, setup: Setup, plan: Plan) -> Self:
        board, album = Board(), Album(setup.options, plan.fingerprint)
        runner = arena.open_for_replay(setup, with_scratch(plan), board, album.fetch)
        drafter, fetch = open_drafter(plan, runner), partial(from_originals, setup.options)
        return cls(plan, board, runner, partial(_make_guide, plan), fetch, drafter, cold_cache=True)

    def front(self, setup: Setup, submit: Submit) -> Front:
        return self.backstage.attach(submit)

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Step():
                self._step(message)
            case Collect():
                self._collect()
            case Landed():
                self._collect(keep=self._flights.count_after(message.ticket))
            case Join():
                self._join(message)
            case Leave():
                self._forget(message.id)
            case Copy():
                self._copy(message)
            case Place():
                if placed := self._slots.start(message):
                    self.send(Actor.SCHEDULER, placed)
            case Prepared() if self._slots.is_loading(message.ticket):
                self.send(Actor.SCHEDULER, self._slots.finish(message.ticket))
            case Prepared():
                self._masks.finish(message)
            case Slow():
                self._masks.distrust(message.id)
            case Timed():
                self._speculator.time(message.laps)

    def settle(self) -> None:
        if suspects := self._flights.suspects(self.backstage.suspects()):
            self.board.work_on(suspects)

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.KV_MANAGER):  # The next one's tickets start over.
            self._flights.void_fences()
        if self.roster.replaced(before, Actor.SCHEDULER):
            while self.state.flights:
                self._land()
            self._slots.abandon_loads()
            for lane_id in list(self.state.lanes):
                self._forget(lane_id)

    def suspects(self, message: Message) -> Sequence[Suspect]:
        if isinstance(message, Step):
            return self._flights.suspects(() if message.solo else self._masks.suspects(), message)
        return self._flights.suspects(super().suspects(message))

    def queue_depth(self) -> int:
        return len(self.state.lanes)

    def snapshot(self) -> Snapshot:
        self._flights.wait_for_all()
        return super().snapshot()

    def restored(self) -> None:
        if self._drafter:  # A replay restores one core again and again.
            for lane_id in self._steerings:
                self._drafter.forget(lane_id)
        self._steerings = {id_: self._steering(id_, lane) for id_, lane in self.state.lanes.items()}
        self._open_parts()
        self._slots.refill()
        for lane_id, lane in self.state.lanes.items():
            lane.seated = False
            self._recompute(lane_id, lane)

    def _open_parts(self) -> None:
        plan, state, steerings, backstage = self.plan, self.state, self._steerings, self.backstage
        self._chunker = Chunker(state.lanes, steerings, self._tabler)
        self._flights = Flights(state.flights, state.lanes, plan, backstage)
        self._masks = Masks(state.lanes, steerings, backstage, self._new_ticket, partial(self.send, Actor.SCHEDULER))
        self._slots = Slots(state.adapters, self._model.adapters, self._fetch, backstage, self._new_ticket)
        self._speculator = Speculator(plan, self._drafter, state.pacer, state.lanes, steerings, backstage.tell)

    def _keep_in_step(self, peers: Peers, hang_timeout_s: float) -> None:
        lockstep = Lockstep(self._model, peers, self.board, self.backstage.between_turns, hang_timeout_s)
        self._model, self._turn = lockstep, lockstep.turn

    def _new_ticket(self) -> int:
        self.state.tickets += 1
        return self.state.tickets

    def _join(self, join: Join) -> None:
        lane = Lane(list(join.tokens), join.computed, [list(table) for table in join.pages], join.terms)
        lane.seat = self.state.free_seats.pop() if self.state.free_seats else NO_SEAT
        self.state.lanes[join.id], self._steerings[join.id] = lane, self._steering(join.id, lane)
        self._masks.join(join.id)
        if self._cold_cache:
            self._recompute(join.id, lane)

    def _steering(self, lane_id: str, lane: Lane) -> Steering:
        return Steering(lane.terms, self._make_guide, partial(self.backstage.do_now, lane_id))

    def _forget(self, lane_id: str) -> None:
        if lane := self.state.lanes.pop(lane_id, None):
            self.backstage.drop(lane.ticket)
            del self._steerings[lane_id]
            self._speculator.forget(lane_id)
            self._flights.forget(lane_id)
            if lane.seat != NO_SEAT:
                self.state.free_seats.append(lane.seat)

    def _copy(self, order: Copy) -> None:
        if self.state.flights and not order.pages:  # A fence, which needn't hold up the next step.
            self.state.flights[-1].fences.append(order.ticket)
            return
        self._flights.wait_for_all()
        self.send(Actor.KV_MANAGER, self.mover.copy(order) if self.mover and order.pages else Copied(order.ticket))

    def _step(self, step: Step) -> None:
        self._make_way_for(step)
        report = Report(step.number)
        chunks = self._chunker.take(step.runs, report)
        self._speculator.add_drafts(step.number, chunks, device_idle=not self.state.flights)
        with self._turn(step.solo):
            forward = self._launch(chunks, report)
            flight = self._flights.add(step, self._new_ticket(), forward.wait)
            if self._speculator.follows and not forward.failed:
                self._speculator.follow(chunks, self._flights.wait_for(flight))
        # No step may be launched in ignorance of an error, or beside a suspect.
        must_land = report.has_refusals or forward.failed or step.solo or self._speculator.follows
        self._collect(keep=0 if must_land else self._flights.most)

    def _make_way_for(self, step: Step) -> None:
        if step.solo:
            self._collect()
            self.board.work_on(self._masks.suspects())
            self._masks.wait()
            self.board.work_on(self.suspects(step))
        while self.state.flights and (
            any(map(self._chunker.needs_its_last_token, step.runs)) or self._speculator.is_worth_a_wait(step.runs)
        ):
            self._answer(self._land())

    def _launch(self, chunks: dict[str, Chunk], report: Report) -> Pass:
        lanes = self.state.lanes
        for lane_id, chunk in chunks.items():
            lanes[lane_id].launch(chunk)
        return launch(self._model, chunks, lambda id_: self._tabler.to_undo(lanes[id_], chunks[id_]), report)

    def _collect(self, keep: int = 0) -> None:
        """Answer all but the latest so many steps."""
        while len(self.state.flights) > keep:
            self._answer(self._land())

    def _land(self) -> Sampled:
        flight = self._flights.take_oldest()
        for ticket in flight.fences:
            self.send(Actor.KV_MANAGER, Copied(ticket))
        return flight.results()

    def _answer(self, sampled: Sampled) -> None:
        self.send(Actor.SCHEDULER, self._speculator.close_drafts(sampled))
        lanes = self.state.lanes
        for sample in sampled.samples:
            if sample.token >= 0:
                lanes[sample.id].take_token(sample.token)
        for sample in sampled.further:
            lanes[sample.id].take_further(sample.token)
        for sample in sampled.samples:
            lane = lanes[sample.id]
            if sample.paused:
                self._masks.pause(sample.id)
            elif sample.error or lane.tokens[-1 - lane.awaited] in lane.terms.stop_ids:
                self._forget(sample.id)
            elif lane.backstage_masks:
                self._masks.prepare(sample.id)

    def _recompute(self, lane_id: str, lane: Lane) -> None:
        for chunk in self._tabler.to_rebuild(lane):
            self._model.launch([chunk])()
            if self._speculator.follows:
                self._speculator.follow({lane_id: chunk}, Sampled(0, ()))


def _make_guide(plan: Plan, grammar: Grammar) -> Guide:
    return load_grammars(Path(plan.folder), plan.model.vocab_size, grammar.eos_ids).guide(grammar.source)
