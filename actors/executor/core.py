"""The executor. It owns all that depends on the token just sampled, so no step waits for the scheduler."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, Self

import msgspec
import structlog

from greenroom.actors.executor import arena
from greenroom.actors.executor.steering import Guide, Steering
from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Front, Submit
from greenroom.actors.runtime.logs import describe
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE
from greenroom.messages.backstage import Prepared, Slow
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.steps import Grammar, Join, Leave, Resume, Run, Sample, Sampled, Scores, Step, Terms
from greenroom.messages.wire import CoreMessage
from greenroom.models.grammar import GrammarError, load_grammars
from greenroom.models.runner import Chunk, Pick

log = structlog.get_logger()

_PROBATION_MASKS = 8  # After a slow mask, so many in a row must be quick before a step waits for one again.


class Model(Protocol):
    def run(self, chunks: Sequence[Chunk]) -> list[Pick | None]: ...


class Lane(msgspec.Struct):
    tokens: list[int]
    computed: int
    tables: list[list[int]]
    terms: Terms
    backstage_masks: int = 0  # How many of its next masks are made off the step's thread.
    ticket: int = 0  # Set while one is.
    paused: bool = False


class ExecutorState(msgspec.Struct):
    lanes: dict[str, Lane] = {}
    tickets: int = 0


class Executor(Core[ExecutorState]):
    actor = Actor.EXECUTOR
    load = staticmethod(arena.load)

    def __init__(
        self,
        plan: Plan,
        board: Board,
        model: Model,
        make_guide: Callable[[Grammar], Guide],
        *,
        cold_cache: bool = False,
    ) -> None:
        """With `cold_cache`, as in a replay, pages that are said to be filled are computed before they are used."""
        super().__init__(plan, board, ExecutorState())
        self.backstage = Backstage()
        self._model = model
        self._make_guide = make_guide
        self._cold_cache = cold_cache
        self._steerings: dict[str, Steering] = {}

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        runner = arena.open_runner(setup, plan, board)
        runner.warm_up()
        return cls(plan, board, runner, partial(_make_guide, plan))

    @classmethod
    def build_for_replay(cls, setup: Setup, plan: Plan) -> Self:
        board = Board()
        runner = arena.open_runner(arena.load_again(setup, plan), plan, board)
        return cls(plan, board, runner, partial(_make_guide, plan), cold_cache=True)

    def front(self, setup: Setup, submit: Submit) -> Front:
        return self.backstage.attach(submit)

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Step():
                self._step(message)
            case Join():
                self._join(message)
            case Leave():
                self._forget(message.id)
            case Prepared() if (lane := self.state.lanes.get(message.id)) and lane.ticket == message.ticket:
                self.backstage.drop(lane.ticket)  # The steering has kept the mask.
                lane.ticket, lane.backstage_masks = 0, _PROBATION_MASKS if message.slow else lane.backstage_masks - 1
                if lane.paused:
                    lane.paused = False
                    self.send(Actor.SCHEDULER, Resume(message.id))
            case Slow() if (lane := self.state.lanes.get(message.id)) and lane.terms.rules.grammar:
                lane.backstage_masks = _PROBATION_MASKS
                self._prepare_mask(message.id, lane)

    def settle(self) -> None:
        self.board.work_on(self.backstage.suspects())

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.SCHEDULER):
            for lane_id in list(self.state.lanes):
                self._forget(lane_id)

    def suspects(self, message: Message) -> Sequence[Suspect]:
        if isinstance(message, Step):
            runs = (Suspect(run.id, run.start, run.start + run.count - 1) for run in message.runs)
            return list({suspect.id: suspect for suspect in (*self.backstage.suspects(), *runs)}.values())
        return super().suspects(message)

    def queue_depth(self) -> int:
        return len(self.state.lanes)

    def restored(self) -> None:
        self._steerings = {id_: Steering(lane.terms, self._make_guide) for id_, lane in self.state.lanes.items()}
        for lane in self.state.lanes.values():
            self._recompute(lane)

    def _join(self, join: Join) -> None:
        lane = Lane(list(join.tokens), join.computed, [list(table) for table in join.pages], join.terms)
        lane.backstage_masks = int(join.terms.rules.grammar is not None)  # The first one compiles the grammar.
        self.state.lanes[join.id], self._steerings[join.id] = lane, Steering(join.terms, self._make_guide)
        self._prepare_mask(join.id, lane)
        if self._cold_cache:
            self._recompute(lane)

    def _forget(self, lane_id: str) -> None:
        if lane := self.state.lanes.pop(lane_id, None):
            self.backstage.drop(lane.ticket)
            del self._steerings[lane_id]

    def _prepare_mask(self, lane_id: str, lane: Lane) -> None:
        if lane.backstage_masks and not lane.ticket:
            self.state.tickets += 1
            lane.ticket = self.state.tickets
            self.backstage.start(lane_id, lane.ticket, partial(self._steerings[lane_id].allowed, tuple(lane.tokens)))

    def _step(self, step: Step) -> None:
        chunks: dict[str, Chunk] = {}
        samples: dict[str, Sample] = {}
        for run in filter(self._extend, step.runs):
            try:
                chunks[run.id] = self._chunk(run)
            except GrammarError as error:
                samples[run.id] = Sample(run.id, error=str(error), dead_end=True)
        samples |= {id_: Sample(id_, paused=True) for id_ in chunks if self.state.lanes[id_].paused}
        results = self._run({id_: chunk for id_, chunk in chunks.items() if chunk.tokens})
        samples |= {result.id: result for result in results if isinstance(result, Sample)}
        for sample in samples.values():
            self._take(sample)
        scores = tuple(result for result in results if isinstance(result, Scores))
        self.send(Actor.SCHEDULER, Sampled(step.number, tuple(samples.values()), scores))

    def _extend(self, run: Run) -> bool:
        """Add a run's pages. Returns False if it was planned before its sequence turned out to have ended or paused."""
        lane = self.state.lanes.get(run.id)
        if lane is None:
            return False
        for table, pages in zip(lane.tables, run.new_pages, strict=False):
            table.extend(pages)
        return run.start == lane.computed

    def _chunk(self, run: Run) -> Chunk:
        lane, end = self.state.lanes[run.id], run.start + run.count
        lane.paused = end == len(lane.tokens) and lane.ticket != 0
        lane.computed = end = end - lane.paused  # The rest still runs, since others may be waiting for its pages.
        sampling = lane.terms.sampling if end == len(lane.tokens) else None
        chunk = Chunk(lane.tokens[run.start : end], run.start, lane.tables, sampling)
        if (top := lane.terms.prompt_logprobs) is not None and run.start < lane.terms.prompt_tokens:
            chunk = chunk._replace(targets=lane.tokens[run.start + 1 : end + 1], target_top=top)
        steering = self._steerings[run.id]
        if sampling is None or steering.idle:
            return chunk
        allowed = self.backstage.do_now(run.id, partial(steering.allowed, lane.tokens))
        banned, counts = steering.banned(lane.tokens, allowed), steering.counts(lane.tokens)
        return chunk._replace(allowed=allowed, banned=banned, counts=counts)

    def _run(self, chunks: dict[str, Chunk]) -> list[Sample | Scores]:
        try:
            picks = self._model.run(list(chunks.values())) if chunks else []
        except Exception as error:
            if len(chunks) > 1:  # Redoing a chunk writes the same bits, so each can be tried alone.
                return [result for id_, chunk in chunks.items() for result in self._run({id_: chunk})]
            (id_,) = chunks
            log.error("the forward pass failed", request_id=id_, error=describe(error))
            return [Sample(id_, error=f"The forward pass failed with {type(error).__name__}.")]
        picked = zip(chunks.items(), picks, strict=True)
        return [result for (id_, chunk), pick in picked if pick for result in _results(id_, chunk, pick)]

    def _take(self, sample: Sample) -> None:
        lane = self.state.lanes[sample.id]
        if sample.error or sample.token in lane.terms.stop_ids:
            self._forget(sample.id)
        elif not sample.paused:
            lane.tokens.append(sample.token)
            self._prepare_mask(sample.id, lane)

    def _recompute(self, lane: Lane) -> None:
        for start in range(0, lane.computed, self.plan.step_tokens):
            stop = min(start + self.plan.step_tokens, lane.computed)
            self._model.run([Chunk(lane.tokens[start:stop], start, lane.tables, None)])


def _results(lane_id: str, chunk: Chunk, pick: Pick) -> Iterator[Sample | Scores]:
    if pick.token == NOT_FINITE:
        yield Sample(lane_id, error="The model's logits are not finite.")
    elif pick.token == ALL_RULED_OUT:
        yield Sample(lane_id, error="The request's constraints, taken together, allow no next token.", dead_end=True)
    else:
        if pick.scores:
            yield Scores(lane_id, chunk.start, tuple(chunk.targets), pick.scores)
        if chunk.sampling:
            yield Sample(lane_id, pick.token, pick.logprobs)


def _make_guide(plan: Plan, grammar: Grammar) -> Guide:
    return load_grammars(Path(plan.folder), plan.model.vocab_size, grammar.eos_ids).guide(grammar.source)
