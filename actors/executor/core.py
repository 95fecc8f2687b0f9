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
from greenroom.actors.executor.chunks import take_chunk
from greenroom.actors.executor.drafters.drafter import Drafter
from greenroom.actors.executor.drafters.registry import open_drafter
from greenroom.actors.executor.flights import Flight, Flights
from greenroom.actors.executor.follower import Follower
from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.leader import Leader
from greenroom.actors.executor.lockstep import Lockstep
from greenroom.actors.executor.masks import Masks
from greenroom.actors.executor.pacer import Pacer
from greenroom.actors.executor.passes import Model, Pass, Results, launch
from greenroom.actors.executor.ranks import among_peers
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
from greenroom.messages.adapters import Place, Placed
from greenroom.messages.backstage import Landed, Prepared, Slow, Timed
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup, Snapshot
from greenroom.messages.steps import Collect, Grammar, Join, Leave, Resume, Run, Sample, Sampled, Step
from greenroom.messages.tiers import Copied, Copy
from greenroom.messages.wire import CoreMessage
from greenroom.models import registry
from greenroom.models.grammar import GrammarError, load_grammars

_MOST_SUSPECTS = 2000  # What a board holds. Only sequences that have left can make them more than the seats.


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
        cold_cache: bool = False,
    ) -> None:
        """With `cold_cache`, as in a replay, pages that are said to be filled are computed before they are used."""
        super().__init__(plan, board, ExecutorState(list(range(plan.seats))))
        self.backstage = Backstage()
        self.mover: Copier | None = None  # A replay has none, since it computes every page that it reads.
        self._model = model
        self._turn: Callable[[bool], AbstractContextManager[object]] = nullcontext
        self._make_guide = make_guide
        self._fetch = fetch
        self._drafter = drafter
        self._cold_cache = cold_cache
        self._tabler = Tabler(plan)
        self._steerings: dict[str, Steering] = {}
        self._speculator = self._new_speculator()
        self._flights = Flights(self.state.flights, self.state.lanes)
        # With a step for each stage, nothing is lost by waiting for the oldest. One CPU has finished its step already.
        self._most_flights = plan.layout.pipeline if plan.overlaps or plan.layout.pipeline > 1 else 0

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
        flights = self.state.flights
        match message:
            case Step():
                self._step(message)
            case Collect():
                self._collect()
            case Landed():
                self._collect(keep=sum(flight.ticket > message.ticket for flight in flights))
            case Join():
                self._join(message)
            case Leave():
                self._forget(message.id)
            case Copy() if flights and not message.pages:
                flights[-1].fences.append(message.ticket)
            case Copy():
                self.send(Actor.KV_MANAGER, self._copy(message))
            case Place() if self._slots.holds(message):
                self.send(Actor.SCHEDULER, Placed(message.slot))
            case Place():
                self._slots.start(message, self._new_ticket())
            case Prepared() if message.ticket in self.state.adapters.loads:
                self.send(Actor.SCHEDULER, self._slots.finish(message.ticket))
            case Prepared() if (lane := self.state.lanes.get(message.id)) and lane.ticket == message.ticket:
                self._masks.finish(message)
                self._resume_if_ready(message.id, lane)
            case Timed():
                self.state.pacer.time(message.laps, self.plan.overlaps)
            case Slow() if (lane := self.state.lanes.get(message.id)) and lane.terms.rules.grammar:
                self._masks.distrust(message.id)

    def settle(self) -> None:
        self.board.work_on(self._with_flights(self.backstage.suspects()))

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.KV_MANAGER):  # The next one's tickets start over.
            for flight in self.state.flights:
                flight.fences.clear()
        if self.roster.replaced(before, Actor.SCHEDULER):
            while self.state.flights:
                self._land()
            self._slots.abandon_loads()
            for lane_id in list(self.state.lanes):
                self._forget(lane_id)

    def suspects(self, message: Message) -> Sequence[Suspect]:
        if isinstance(message, Step):
            return self._with_flights(() if message.solo else self._masks.suspects(), message)
        return self._with_flights(super().suspects(message))

    def queue_depth(self) -> int:
        return len(self.state.lanes)

    def snapshot(self) -> Snapshot:
        self._flights.wait_for_all()
        return super().snapshot()

    def restored(self) -> None:
        self._slots.refill()
        if self._drafter:  # A replay restores one core again and again.
            for lane_id in self._steerings:
                self._drafter.forget(lane_id)
        self._steerings = {id_: self._steering(id_, lane) for id_, lane in self.state.lanes.items()}
        self._speculator = self._new_speculator()
        self._flights = Flights(self.state.flights, self.state.lanes)
        for lane_id, lane in self.state.lanes.items():
            lane.seated = False
            self._recompute(lane_id, lane)

    @property
    def _slots(self) -> Slots:
        return Slots(self.state.adapters, self._model.adapters, self._fetch, self.backstage)

    @property
    def _masks(self) -> Masks:
        return Masks(self.state.lanes, self._steerings, self.backstage, self._new_ticket)

    def _keep_in_step(self, peers: Peers, hang_timeout_s: float) -> None:
        lockstep = Lockstep(self._model, peers, self.board, self.backstage.between_turns, hang_timeout_s)
        self._model, self._turn = lockstep, lockstep.turn

    def _new_ticket(self) -> int:
        self.state.tickets += 1
        return self.state.tickets

    def _new_speculator(self) -> Speculator:
        state = self.state
        return Speculator(self.plan, self._drafter, state.pacer, state.lanes, self._steerings, self.backstage.tell)

    def _join(self, join: Join) -> None:
        lane = Lane(list(join.tokens), join.computed, [list(table) for table in join.pages], join.terms)
        lane.seat = self.state.free_seats.pop() if self.state.free_seats else NO_SEAT
        lane.backstage_masks = int(join.terms.rules.grammar is not None)  # The first one compiles the grammar.
        self.state.lanes[join.id], self._steerings[join.id] = lane, self._steering(join.id, lane)
        self._masks.prepare(join.id)
        if self._cold_cache:
            self._recompute(join.id, lane)

    def _steering(self, lane_id: str, lane: Lane) -> Steering:
        return Steering(lane.terms, self._make_guide, lambda work: self.backstage.do_now(lane_id, work))

    def _forget(self, lane_id: str) -> None:
        if lane := self.state.lanes.pop(lane_id, None):
            self.backstage.drop(lane.ticket)
            del self._steerings[lane_id]
            self._speculator.forget(lane_id)
            if lane.seat != NO_SEAT:
                self.state.free_seats.append(lane.seat)
            for flight in self.state.flights:
                flight.departed.append(lane_id)

    def _with_flights(self, others: Sequence[Suspect], next_step: Step | None = None) -> Sequence[Suspect]:
        flying = self._flights.suspects(next_step)
        return [*flying.values(), *(other for other in others if other.id not in flying)][:_MOST_SUSPECTS]

    def _copy(self, order: Copy) -> Copied:
        self._flights.wait_for_all()
        return self.mover.copy(order) if self.mover and order.pages else Copied(order.ticket)

    def _step(self, step: Step) -> None:
        self._make_way_for(step)
        chunks: dict[str, Chunk] = {}
        errors: Results = []
        pauses: Results = []
        for run in filter(self._extend, step.runs):
            try:
                chunk = take_chunk(self.state.lanes[run.id], run.count, self._tabler, self._steerings[run.id])
            except GrammarError as error:
                errors.append(Sample(run.id, error=str(error), dead_end=True))
                continue
            if chunk.tokens:
                chunks[run.id] = chunk
            if len(chunk.tokens) < run.count:
                pauses.append(Sample(run.id, paused=True))
        self._speculator.add_drafts(step.number, chunks, device_idle=not self.state.flights)
        with self._turn(step.solo):
            forward = self._launch(chunks)
            flight, wait = Flight(step, self._new_ticket()), forward.wait
            if self.plan.layout.pipeline > 1:
                wait = self.backstage.watch(wait, Landed(flight.ticket))
            self._flights.add(flight, lambda: errors + pauses + wait())
            if self._speculator.follows and not forward.failed:
                self._speculator.follow(chunks, self._flights.wait_for(flight))
        # No step may be launched in ignorance of an error, or beside a suspect.
        must_land = errors or forward.failed or step.solo or self._speculator.follows
        self._collect(keep=0 if must_land else self._most_flights)

    def _make_way_for(self, step: Step) -> None:
        if step.solo:
            self._collect()
            self.board.work_on(self._masks.suspects())
            self._masks.wait()
            self.board.work_on(self.suspects(step))
        while self.state.flights and (
            any(map(self._needs_its_last_token, step.runs)) or self._speculator.is_worth_a_wait(step.runs)
        ):
            self._answer(self._land())

    def _needs_its_last_token(self, run: Run) -> bool:
        lane = self.state.lanes.get(run.id)
        if lane is None or not lane.awaited:
            return False
        return self._steerings[run.id].reads_tokens or lane.drafted > 0 or not lane.seated

    def _extend(self, run: Run) -> bool:
        """Add a run's pages. Returns False if it was planned before its sequence turned out to have ended or paused."""
        lane = self.state.lanes.get(run.id)
        if lane is None:
            return False
        if run.new_pages:
            self._tabler.extend(lane, run.new_pages)
        return run.start <= lane.computed

    def _launch(self, chunks: dict[str, Chunk]) -> Pass:
        for lane_id, chunk in chunks.items():
            lane = self.state.lanes[lane_id]
            lane.seated = lane.seat != NO_SEAT
            if chunk.sampling:
                lane.await_token()
        return launch(self._model, chunks, lambda id_: self._tabler.to_undo(self.state.lanes[id_], chunks[id_]))

    def _collect(self, keep: int = 0) -> None:
        """Answer all but the latest so many steps."""
        while len(self.state.flights) > keep:
            self._answer(self._land())

    def _land(self) -> Flight:
        flight = self._flights.take_oldest()
        for ticket in flight.fences:
            self.send(Actor.KV_MANAGER, Copied(ticket))
        return flight

    def _answer(self, flight: Flight) -> None:
        assert flight.sampled
        departed = set(flight.departed)
        samples = tuple([sample for sample in flight.sampled.samples if sample.id not in departed])
        scores = tuple([scores for scores in flight.sampled.scores if scores.id not in departed])
        further = tuple([sample for sample in flight.sampled.further if sample.id not in departed])
        drafts = self._speculator.count_accepted(samples, further)
        for sample in samples:
            if sample.token >= 0:
                self.state.lanes[sample.id].take_token(sample.token)
        for sample in further:
            self.state.lanes[sample.id].take_further(sample.token)
        self.send(Actor.SCHEDULER, Sampled(flight.step.number, samples, scores, further, drafts))
        for sample in samples:
            self._go_on(sample)
        self._speculator.stopwatch.answered(flight.step.number)

    def _go_on(self, sample: Sample) -> None:
        lane = self.state.lanes[sample.id]
        if sample.paused:
            lane.paused = True
            self._resume_if_ready(sample.id, lane)
        elif sample.error or lane.tokens[-1 - lane.awaited] in lane.terms.stop_ids:
            self._forget(sample.id)
        elif lane.backstage_masks:
            self._masks.prepare(sample.id)

    def _resume_if_ready(self, lane_id: str, lane: Lane) -> None:
        if lane.paused and not lane.ticket:
            lane.paused = False
            self.send(Actor.SCHEDULER, Resume(lane_id))

    def _recompute(self, lane_id: str, lane: Lane) -> None:
        for chunk in self._tabler.to_rebuild(lane):
            self._model.launch([chunk])()
            if self._speculator.follows:
                self._speculator.follow({lane_id: chunk}, Sampled(0, ()))


def _make_guide(plan: Plan, grammar: Grammar) -> Guide:
    return load_grammars(Path(plan.folder), plan.model.vocab_size, grammar.eos_ids).guide(grammar.source)
