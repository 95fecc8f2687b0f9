"""Puts drafts at the end of a step's chunks. It trusts nothing that a drafter says or does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import index
from typing import TypeVar

import structlog
from msgspec.structs import replace

from greenroom.actors.executor.drafters.drafter import Ask, Computed, Draft, Drafter
from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.pacer import Load, Pacer
from greenroom.actors.executor.steering import Steering
from greenroom.actors.executor.stopwatch import Stopwatch
from greenroom.actors.runtime.logs import describe
from greenroom.kernels.device import DeviceError
from greenroom.kernels.step import PICKED, Chunk
from greenroom.messages.backstage import Lap, Timed
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Run, Sampled

log = structlog.get_logger()

Result = TypeVar("Result")


class Speculator:
    def __init__(
        self,
        plan: Plan,
        drafter: Drafter | None,
        pacer: Pacer,
        lanes: Mapping[str, Lane],
        steerings: Mapping[str, Steering],
        tell: Callable[[Timed], None],
    ) -> None:
        self._stopwatch = Stopwatch(tell, plan.steps_in_flight)
        self.follows = drafter is not None and drafter.follows
        self._plan = plan
        self._drafter = drafter
        self._pacer = pacer
        self._lanes = lanes
        self._steerings = steerings
        self._failures = 0

    def is_worth_a_wait(self, runs: Sequence[Run]) -> bool:
        """Whether to give up overlap for these runs, since no draft can follow a token that is still on the device."""
        if not (self._drafter and self._plan.overlaps):
            return False
        counts = {run.id: run.count for run in runs if run.id in self._lanes}
        if not (rooms := self._rooms(counts, sum(counts.values()))):
            return False
        load = self._load(counts)
        if load.serial:
            return self._pacer.would_allot(rooms, load)
        depths = self._pacer.allot(rooms, load)
        awaiting = {id_: depth + 1 for id_, depth in depths.items() if self._lanes[id_].awaited}
        for id_ in awaiting:  # Cheaper than a copy of all the tokens before it.
            self._lanes[id_].tokens.pop()
        drafts = self._propose(awaiting)
        for id_ in awaiting:
            self._lanes[id_].tokens.append(PICKED)
        return self._pacer.would_verify({id_: draft.after_first() for id_, draft in drafts.items()}, load)

    def add_drafts(self, step_number: int, chunks: dict[str, Chunk], *, device_idle: bool) -> None:
        if self._drafter is None or not chunks:
            return
        counts = {id_: len(chunk.tokens) for id_, chunk in chunks.items()}
        load, step_tokens = self._load(counts), sum(counts.values())
        ready = [id_ for id_, chunk in chunks.items() if chunk.sampling and not self._lanes[id_].awaited]
        spare_tokens = self._plan.step_tokens - step_tokens
        if rooms := self._rooms(ready, step_tokens):
            drafts = self._propose(self._pacer.allot(rooms, load))
            lengths = self._pacer.trim(drafts, load)
            for id_, draft in drafts.items():
                lane, chunk = self._lanes[id_], chunks[id_]
                tokens = draft.tokens[: min(lengths.get(id_, 0), spare_tokens)]
                if tokens and (steers := self._steerings[id_].along(lane.tokens, tokens)):
                    chunks[id_] = chunk._replace(tokens=[*chunk.tokens, *tokens[: len(steers)]], drafts=steers)
                    lane.drafted = len(steers)
                    spare_tokens -= lane.drafted
                lane.next_guess = next(iter(draft.tokens[lane.drafted :]), None)
        drafted = self._plan.step_tokens - step_tokens - spare_tokens
        lap = None if load.prompt_tokens else Lap(load.streams, drafted, stalled=load.overlaps and device_idle)
        self._stopwatch.launched(step_number, lap)

    def follow(self, chunks: Mapping[str, Chunk], sampled: Sampled) -> None:
        """The pass of these chunks has just ended, and the lanes have yet to take what it picked."""
        picked: dict[str, list[int]] = {id_: [] for id_ in chunks}
        for sample in (*sampled.samples, *sampled.further):
            if sample.token >= 0:
                picked[sample.id].append(sample.token)
        computed = []
        for id_, chunk in chunks.items():
            lane, accepted = self._lanes[id_], max(0, len(picked[id_]) - 1)
            tokens = lane.tokens[:-1] + picked[id_] if lane.awaited else lane.tokens
            computed.append(Computed(id_, chunk, len(chunk.tokens) - len(chunk.drafts) + accepted, tokens))
        if computed:
            self._guarded(lambda drafter: drafter.follow(computed))

    def close_drafts(self, sampled: Sampled) -> Sampled:
        """For a step that is being answered. Returns its answer with how its drafts fared."""
        if self._drafter is None:
            return sampled
        self._stopwatch.answered(sampled.step)
        picks = {sample.id: [sample.token] for sample in sampled.samples if self._lanes[sample.id].has_guessed}
        for sample in sampled.further:
            picks[sample.id].append(sample.token)
        drafts = []
        for id_, own in picks.items():
            lane, accepted = self._lanes[id_], len(own) - 1
            judged = lane.drafted + (lane.next_guess is not None)
            self._pacer.observe(id_, judged, accepted + (accepted == lane.drafted and own[-1] == lane.next_guess))
            if lane.drafted:
                drafts.append((lane.drafted, accepted))
            lane.drafted, lane.next_guess = 0, None
        return replace(sampled, drafts=tuple(drafts)) if drafts else sampled

    def time(self, laps: Sequence[Lap]) -> None:
        self._pacer.time(laps, self._plan.overlaps)

    def forget(self, lane_id: str) -> None:
        self._pacer.forget(lane_id)
        self._guarded(lambda drafter: drafter.forget(lane_id))

    def _load(self, counts: Mapping[str, int]) -> Load:
        """`counts` has how many tokens each lane computes in the step."""
        assert self._drafter
        streams, overlaps = sum([self._lanes[id_].streaming for id_ in counts]), self._plan.overlaps
        stalls = overlaps and not self.follows and not any(self._steerings[id_].reads_tokens for id_ in counts)
        return Load(streams, sum(counts.values()) - streams, self._drafter.serial, overlaps, stalls)

    def _rooms(self, lane_ids: Iterable[str], step_tokens: int) -> dict[str, int]:
        most_tokens = min(self._plan.draft_tokens, self._plan.step_tokens - step_tokens)
        return {id_: room for id_ in lane_ids if (room := min(self._lanes[id_].draft_room, most_tokens)) > 0}

    def _propose(self, depths: Mapping[str, int]) -> dict[str, Draft]:
        lanes = ((id_, depth, self._lanes[id_]) for id_, depth in depths.items())
        asks = [
            Ask(id_, lane.tokens, depth, lane.tables, lane.terms, self._steerings[id_], lane.bookmark)
            for id_, depth, lane in lanes
        ]

        def propose(drafter: Drafter) -> dict[str, Draft]:
            with self._stopwatch.drafting(passes=max(depths.values()) if drafter.serial else 1):
                drafts = zip(asks, drafter.propose(asks), strict=True)
                usable = [(ask.id, self._usable(ask, draft)) for ask, draft in drafts if draft.tokens]
            return {id_: draft for id_, draft in usable if draft.tokens}

        return (asks and self._guarded(propose)) or {}

    def _usable(self, ask: Ask, draft: Draft) -> Draft:
        """Nothing follows a stop id, so it takes no row: the row before it can pick it."""
        tokens = []
        for token in map(index, draft.tokens[: ask.most_tokens]):
            if token in ask.terms.stop_ids or not 0 <= token < self._plan.model.vocab_size:
                break
            tokens.append(token)
        return Draft(tokens, list(map(float, draft.chances[: len(tokens)])))

    def _guarded(self, deed: Callable[[Drafter], Result]) -> Result | None:
        try:
            return None if self._drafter is None else deed(self._drafter)
        except DeviceError:
            raise
        except Exception as error:
            self._failures += 1
            if self._failures.bit_count() == 1:  # It may well fail in every step.
                log.error("the drafter failed, which costs only speed", error=describe(error), times=self._failures)
            return None
