"""The executor. It owns all that depends on the token just sampled, so no step waits for the scheduler."""

from collections.abc import Sequence
from typing import Protocol, Self

import msgspec
import structlog
from msgspec.structs import replace

from greenroom.actors.executor import arena
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.actors.runtime.logs import describe
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Join, Leave, Run, Sample, Sampled, Step
from greenroom.messages.wire import CoreMessage
from greenroom.models.runner import Chunk, Pick

log = structlog.get_logger()


class Model(Protocol):
    def run(self, chunks: Sequence[Chunk]) -> list[Pick | None]: ...


class Lane(msgspec.Struct):
    tokens: list[int]
    computed: int
    tables: list[list[int]]
    sampling: Sampling
    stop_ids: tuple[int, ...]


class ExecutorState(msgspec.Struct):
    lanes: dict[str, Lane] = {}


class Executor(Core[ExecutorState]):
    actor = Actor.EXECUTOR
    load = staticmethod(arena.load)

    def __init__(self, plan: Plan, board: Board, model: Model, *, cold_cache: bool = False) -> None:
        """With `cold_cache`, as in a replay, pages that are said to be filled are computed before they are used."""
        super().__init__(plan, board, ExecutorState())
        self._model = model
        self._cold_cache = cold_cache

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        runner = arena.open_runner(setup, plan, board)
        runner.warm_up()
        return cls(plan, board, runner)

    @classmethod
    def build_for_replay(cls, setup: Setup, plan: Plan) -> Self:
        board = Board()
        return cls(plan, board, arena.open_runner(arena.load_again(setup, plan), plan, board), cold_cache=True)

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Step():
                self._step(message)
            case Join():
                tables = [list(table) for table in message.pages]
                lane = Lane(list(message.tokens), message.computed, tables, message.sampling, message.stop_ids)
                self.state.lanes[message.id] = lane
                if self._cold_cache:
                    self._recompute(lane)
            case Leave():
                self.state.lanes.pop(message.id, None)

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.SCHEDULER):
            self.state.lanes.clear()

    def suspects(self, message: Message) -> Sequence[Suspect]:
        if isinstance(message, Step):
            return [Suspect(run.id, run.start, run.start + run.count - 1) for run in message.runs]
        return super().suspects(message)

    def queue_depth(self) -> int:
        return len(self.state.lanes)

    def restored(self) -> None:
        for lane in self.state.lanes.values():
            self._recompute(lane)

    def _step(self, step: Step) -> None:
        # A run with no lane was planned before its sequence turned out to have ended.
        chunks = {run.id: self._chunk(run) for run in step.runs if run.id in self.state.lanes}
        samples = self._sample(chunks) if chunks else []
        for sample in samples:
            lane = self.state.lanes[sample.id]
            lane.tokens.append(sample.token)
            if sample.error or sample.token in lane.stop_ids:
                del self.state.lanes[sample.id]
        self.send(Actor.SCHEDULER, Sampled(step.number, tuple(samples)))

    def _chunk(self, run: Run) -> Chunk:
        lane = self.state.lanes[run.id]
        for table, pages in zip(lane.tables, run.new_pages, strict=False):
            table.extend(pages)
        lane.computed = run.start + run.count
        sampling = lane.sampling if lane.computed == len(lane.tokens) else None
        return Chunk(lane.tokens[run.start : lane.computed], run.start, lane.tables, sampling)

    def _sample(self, chunks: dict[str, Chunk]) -> list[Sample]:
        try:
            picks = self._model.run(list(chunks.values()))
        except Exception as error:
            if len(chunks) > 1:  # Redoing a chunk writes the same bits, so each can be tried alone.
                return [sample for id_, chunk in chunks.items() for sample in self._sample({id_: chunk})]
            (id_,) = chunks
            log.error("the forward pass failed", request_id=id_, error=describe(error))
            return [Sample(id_, error=f"The forward pass failed with {type(error).__name__}.")]
        samples = [Sample(id_, pick.token, pick.logprobs) for id_, pick in zip(chunks, picks, strict=True) if pick]
        return [s if s.token >= 0 else replace(s, error="The model's logits are not finite.") for s in samples]

    def _recompute(self, lane: Lane) -> None:
        for start in range(0, lane.computed, self.plan.step_tokens):
            stop = min(start + self.plan.step_tokens, lane.computed)
            self._model.run([Chunk(lane.tokens[start:stop], start, lane.tables, None)])
