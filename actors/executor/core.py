"""The executor. It owns all that depends on the token just sampled, so no step waits for the scheduler.

On a device that works while the host does, a step is answered only once the next is launched, or on a Collect. The
tokens that it picks reach that next step on the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from greenroom.actors.executor import arena, loader
from greenroom.actors.executor.adapters import Fetch, Slots, SlotsState, from_originals, from_store
from greenroom.actors.executor.drafters.drafter import Drafter
from greenroom.actors.executor.drafters.registry import open_drafter
from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.mover import DeviceMover
from greenroom.actors.executor.pacer import Pacer
from greenroom.actors.executor.passes import Model, Pass, Results, launch, report
from greenroom.actors.executor.speculator import Speculator
from greenroom.actors.executor.steering import Guide, Steering
from greenroom.actors.executor.tables import Tabler, with_scratch
from greenroom.actors.runtime.album import Album
from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Front, Submit
from greenroom.actors.runtime.media import MediaStore
from greenroom.actors.runtime.mover import Frames, Mover
from greenroom.actors.runtime.store import Store
from greenroom.kernels.devices import preload_device
from greenroom.kernels.step import NO_SEAT, Chunk
from greenroom.messages.adapters import Place, Placed
from greenroom.messages.backstage import Prepared, Slow, Timed
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup, Snapshot
from greenroom.messages.steps import Collect, Grammar, Join, Leave, Resume, Run, Sample, Sampled, Step
from greenroom.messages.tiers import Copied, Copy
from greenroom.messages.wire import CoreMessage
from greenroom.models import registry
from greenroom.models.grammar import GrammarError, load_grammars

_PROBATION_MASKS = 8  # After a slow mask, so many in a row must be quick before a step waits for one again.


class Flight(msgspec.Struct):
    """A step that is launched and not yet answered."""

    step: Step
    departed: list[str] = []  # The sequences that have ended or left since, whose results no longer count.
    sampled: Sampled | None = None  # Set once the device has finished it.


class ExecutorState(msgspec.Struct):
    free_seats: list[int]
    lanes: dict[str, Lane] = {}
    flight: Flight | None = None
    adapters: SlotsState = msgspec.field(default_factory=SlotsState)
    tickets: int = 0
    pacer: Pacer = msgspec.field(default_factory=Pacer)


class Executor(Core[ExecutorState]):
    actor = Actor.EXECUTOR
    load = staticmethod(loader.load)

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
        self.mover: Mover | None = None  # A replay has none, since it computes every page that it reads.
        self._model = model
        self._make_guide = make_guide
        self._fetch = fetch
        self._drafter = drafter
        self._cold_cache = cold_cache
        self._tabler = Tabler(plan)
        self._steerings: dict[str, Steering] = {}
        self._speculator = self._new_speculator()
        self._results: Callable[[], Results] = list  # Waits for those of the flight.

    @classmethod
    def preload(cls, setup: Setup) -> None:
        registry.preload(Path(setup.folder), trust_code=setup.options.trust_remote_code)
        preload_device(setup.plan.device if setup.plan else setup.options.device)

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        store = Store(Path(setup.run_folder))
        runner = arena.open_runner(setup, plan, board, MediaStore(store, plan.fingerprint).fetch)
        fetch = partial(from_store, store)
        executor = cls(plan, board, runner, partial(_make_guide, plan), fetch, open_drafter(plan, runner))
        executor.mover = DeviceMover(runner.blueprint.cache.memory, Frames(setup.frames_fd, plan), plan)
        return executor

    @classmethod
    def build_for_replay(cls, setup: Setup, plan: Plan) -> Self:
        board, album = Board(), Album(setup.options, plan.fingerprint)
        runner = arena.open_runner(replace(setup, arena_fds=()), with_scratch(plan), board, album.fetch)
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
            case Join():
                self._join(message)
            case Leave():
                self._forget(message.id)
            case Copy():
                self._wait_for_flight()
                self.send(Actor.KV_MANAGER, self.mover.copy(message) if self.mover else Copied(message.ticket))
            case Place() if self._slots.holds(message):
                self.send(Actor.SCHEDULER, Placed(message.slot))
            case Place():
                self.state.tickets += 1
                self._slots.start(message, self.state.tickets)
            case Prepared() if message.ticket in self.state.adapters.loads:
                self.send(Actor.SCHEDULER, self._slots.finish(message.ticket))
            case Prepared() if (lane := self.state.lanes.get(message.id)) and lane.ticket == message.ticket:
                self.backstage.drop(lane.ticket)  # The steering has kept the mask.
                lane.ticket, lane.backstage_masks = 0, _PROBATION_MASKS if message.slow else lane.backstage_masks - 1
                if lane.paused:
                    lane.paused = False
                    self.send(Actor.SCHEDULER, Resume(message.id))
            case Timed():
                self.state.pacer.time(message.laps, self.plan.overlaps)
            case Slow() if (lane := self.state.lanes.get(message.id)) and lane.terms.rules.grammar:
                lane.backstage_masks = _PROBATION_MASKS
                self._prepare_mask(message.id, lane)

    def settle(self) -> None:
        self.board.work_on(self.backstage.suspects())

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.SCHEDULER):
            self.state.flight = None
            self._slots.abandon_loads()
            for lane_id in list(self.state.lanes):
                self._forget(lane_id)

    def suspects(self, message: Message) -> Sequence[Suspect]:
        if isinstance(message, Step):
            runs = (Suspect(run.id, run.start, self._start_of(run) + run.count - 1) for run in message.runs)
            masks = () if message.solo else self._mask_suspects()
            return list({suspect.id: suspect for suspect in (*masks, *runs)}.values())
        return super().suspects(message)

    def queue_depth(self) -> int:
        return len(self.state.lanes)

    def snapshot(self) -> Snapshot:
        self._wait_for_flight()
        return super().snapshot()

    def restored(self) -> None:
        self._slots.refill()
        if self._drafter:  # A replay restores one core again and again.
            for lane_id in self._steerings:
                self._drafter.forget(lane_id)
        self._steerings = {id_: self._steering(id_, lane) for id_, lane in self.state.lanes.items()}
        self._speculator = self._new_speculator()
        for lane_id, lane in self.state.lanes.items():
            lane.seated = False
            self._recompute(lane_id, lane)

    @property
    def _slots(self) -> Slots:
        return Slots(self.state.adapters, self._model.adapters, self._fetch, self.backstage)

    def _new_speculator(self) -> Speculator:
        state = self.state
        return Speculator(self.plan, self._drafter, state.pacer, state.lanes, self._steerings, self.backstage.tell)

    def _join(self, join: Join) -> None:
        lane = Lane(list(join.tokens), join.computed, [list(table) for table in join.pages], join.terms)
        lane.seat = self.state.free_seats.pop() if self.state.free_seats else NO_SEAT
        lane.backstage_masks = int(join.terms.rules.grammar is not None)  # The first one compiles the grammar.
        self.state.lanes[join.id], self._steerings[join.id] = lane, self._steering(join.id, lane)
        self._prepare_mask(join.id, lane)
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
            if self.state.flight:
                self.state.flight.departed.append(lane_id)

    def _prepare_mask(self, lane_id: str, lane: Lane) -> None:
        if lane.backstage_masks and not (lane.ticket or lane.awaited):
            self.state.tickets += 1
            lane.ticket = self.state.tickets
            self.backstage.start(lane_id, lane.ticket, partial(self._steerings[lane_id].allowed, tuple(lane.tokens)))

    def _mask_suspects(self) -> list[Suspect]:
        """Not those whose adapters are loading, as after every crash: a poison request would never be alone."""
        return [suspect for suspect in self.backstage.suspects() if suspect.id in self.state.lanes]

    def _step(self, step: Step) -> None:
        if step.solo and (masks := self._mask_suspects()):
            self.board.work_on(masks)
            self.backstage.wait_for(self.state.lanes[suspect.id].ticket for suspect in masks)
            self.board.work_on(self.suspects(step))
        if self.state.flight and (
            any(map(self._needs_its_last_token, step.runs)) or self._speculator.is_worth_a_wait(step.runs)
        ):
            self._collect()
            self.board.work_on(self.suspects(step))
        chunks: dict[str, Chunk] = {}
        setbacks: Results = []
        for run in filter(self._extend, step.runs):
            try:
                chunks[run.id] = self._chunk(run)
            except GrammarError as error:
                setbacks.append(Sample(run.id, error=str(error), dead_end=True))
        setbacks += [Sample(id_, paused=True) for id_ in chunks if self.state.lanes[id_].paused]
        chunks = {id_: chunk for id_, chunk in chunks.items() if chunk.tokens}
        self._speculator.add_drafts(step.number, chunks, device_idle=self.state.flight is None)
        forward = self._launch(chunks)
        earlier = self._wait_for_flight()
        self.state.flight, self._results = Flight(step), lambda: setbacks + forward.wait()
        if earlier:
            self._answer(earlier)
        if self._speculator.follows and not forward.failed:
            self._follow(chunks)
        # No step may be launched in ignorance of a setback.
        if setbacks or forward.failed or self._speculator.follows or not self.plan.overlaps:
            self._collect()

    def _follow(self, chunks: dict[str, Chunk]) -> None:
        flight = self._wait_for_flight()
        assert flight and flight.sampled
        self._speculator.follow(chunks, flight.sampled)

    def _needs_its_last_token(self, run: Run) -> bool:
        lane = self.state.lanes.get(run.id)
        if lane is None or not lane.awaited:
            return False
        return self._steerings[run.id].reads_tokens or lane.drafted > 0 or not lane.seated

    def _start_of(self, run: Run) -> int:
        lane = self.state.lanes.get(run.id)
        return max(run.start, lane.computed) if lane else run.start

    def _extend(self, run: Run) -> bool:
        """Add a run's pages. Returns False if it was planned before its sequence turned out to have ended or paused."""
        lane = self.state.lanes.get(run.id)
        if lane is None:
            return False
        if run.new_pages:
            self._tabler.extend(lane, run.new_pages)
        return run.start <= lane.computed

    def _chunk(self, run: Run) -> Chunk:
        lane = self.state.lanes[run.id]
        start, end = lane.computed, lane.computed + run.count
        lane.paused = end == len(lane.tokens) and lane.ticket != 0
        lane.computed = end = end - lane.paused  # The rest still runs, since others may be waiting for its pages.
        sampling = lane.terms.sampling if end == len(lane.tokens) else None
        tokens, tables = lane.tokens[start:end], self._tabler.for_chunk(lane.tables, start, end)
        chunk = Chunk(
            tokens,
            start,
            tables,
            sampling,
            seat=lane.seat,
            continues=lane.seated,
            regime=lane.terms.regime,
            adapter=lane.adapter,
            spans=lane.terms.spans,
        )
        if (top := lane.terms.prompt_logprobs) is not None and start < lane.terms.prompt_tokens:
            chunk = chunk._replace(targets=lane.tokens[start + 1 : end + 1], target_top=top)
        steering = self._steerings[run.id]
        if sampling is None or steering.idle:
            return chunk
        allowed = steering.allowed_after(lane.tokens)
        banned, counts = steering.banned(lane.tokens, allowed), steering.counts(lane.tokens)
        return chunk._replace(allowed=allowed, banned=banned, counts=counts, rivals=steering.rivals)

    def _launch(self, chunks: dict[str, Chunk]) -> Pass:
        for lane_id, chunk in chunks.items():
            lane = self.state.lanes[lane_id]
            lane.seated = lane.seat != NO_SEAT
            if chunk.sampling:
                lane.await_token()
        return launch(self._model, chunks, lambda id_: self._tabler.to_undo(self.state.lanes[id_], chunks[id_]))

    def _collect(self) -> None:
        flight, self.state.flight = self._wait_for_flight(), None
        if flight:
            self._answer(flight)

    def _wait_for_flight(self) -> Flight | None:
        if (flight := self.state.flight) and not flight.sampled:
            if self.plan.overlaps:  # It is in this wait that a fault or a hang of the device shows.
                self.board.work_on(self.suspects(flight.step))
            flight.sampled = report(flight.step.number, self._results())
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
        for sample in samples:
            self._go_on(sample)
        self._speculator.stopwatch.answered(flight.step.number)
        self.send(Actor.SCHEDULER, Sampled(flight.step.number, samples, scores, further, drafts))

    def _go_on(self, sample: Sample) -> None:
        lane = self.state.lanes[sample.id]
        if sample.error or (not sample.paused and lane.tokens[-1 - lane.awaited] in lane.terms.stop_ids):
            self._forget(sample.id)
        elif not sample.paused:
            self._prepare_mask(sample.id, lane)

    def _recompute(self, lane_id: str, lane: Lane) -> None:
        for chunk in self._tabler.to_rebuild(lane):
            self._model.launch([chunk])()
            if self._speculator.follows:
                self._speculator.follow({lane_id: chunk}, Sampled(0, ()))


def _make_guide(plan: Plan, grammar: Grammar) -> Guide:
    return load_grammars(Path(plan.folder), plan.model.vocab_size, grammar.eos_ids).guide(grammar.source)
