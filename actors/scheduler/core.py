"""The scheduler: one loop of integers that takes each sequence from the queue, through its steps, to its end."""

from bisect import insort
from functools import partial
from operator import attrgetter
from typing import Self

import structlog

from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.actors.scheduler.account import Account
from greenroom.actors.scheduler.allocator import Allocator
from greenroom.actors.scheduler.census import count_step, load_of
from greenroom.actors.scheduler.planner import Planner
from greenroom.actors.scheduler.prefixes import commit_of, holding_of, match_of
from greenroom.actors.scheduler.queue import Queue
from greenroom.actors.scheduler.residency import Residency, ResidencyState, Slot
from greenroom.actors.scheduler.state import SchedulerState
from greenroom.actors.scheduler.track import Stage, Track
from greenroom.messages.adapters import Placed
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.control import Setup
from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.pages import Grant, Holdings, Matched, Release, Warmth
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Begin, Cancel, Census, Failed, Sequence
from greenroom.messages.steps import CacheHit, Leave, Resume, Run, Sample, Sampled, Tokens
from greenroom.messages.wire import CoreMessage

log = structlog.get_logger()


class Scheduler(Core[SchedulerState]):
    """Subclass this and override `rank` to change who goes first."""

    actor = Actor.SCHEDULER

    def __init__(self, plan: Plan, board: Board) -> None:
        residency = ResidencyState([Slot() for _ in range(plan.adapter_slots)])
        super().__init__(plan, board, SchedulerState(_empty_accounts(plan), residency=residency))
        self._open_parts()

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        return cls(plan, board)

    def rank(self, sequence: Sequence) -> float:
        """Among one tenant's sequences, lower ranks are admitted first. Equal ranks go by arrival."""
        return sequence.job.priority

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Sampled():
                self._finish_step(message)
            case Sequence():
                self._enqueue(message)
            case Cancel() if track := self._tracks.get(message.id):
                self._cancel(track)
            case Matched() if (track := self._tracks.get(message.id)) and track.admission == message.admission:
                self._allocator.append(track, message.pages)
                track.stops = message.stops
                track.cached_tokens = track.computed = track.pages * PAGE_TOKENS
                self._make_ready(track)
            case Warmth() if track := self._tracks.get(message.id):
                self.state.queue.warm(track, message.steps)
            case Placed():
                self._finish_load(message)
            case Grant() if message.generation == self.roster.generation:
                account = self.state.accounts[message.pool]
                account.free[:0], account.asked = reversed(message.pages), False
            case Resume() if (track := self._tracks.get(message.id)) and track.stage is Stage.PAUSED:
                track.move(Stage.JOINED, first_step=self.state.steps + 1)
            case Census():
                self.send(Actor.GATEWAY, load_of(self.state), message.gateway)

    def settle(self) -> None:
        for place in self._residency.arrange():
            self.send(Actor.EXECUTOR, place)
        self._admit()
        for errand in self.state.queue.watches.errands(self._tracks):
            self.send(Actor.KV_MANAGER, errand)
        self._planner.plan_steps()
        for want in self._allocator.wants(self.state.running):
            self.send(Actor.KV_MANAGER, want)

    def recast(self, before: Roster) -> None:
        distrusted = self.roster.generation != before.generation
        gateways = self.roster.epochs(Actor.GATEWAY)
        if self.roster.replaced(before, Actor.EXECUTOR):
            self._residency.lose_all()
            self.state.encoded.clear()
        if distrusted or self.roster.replaced(before, Actor.EXECUTOR):
            self._rewind()
        if distrusted:
            self._start_over()
        if distrusted or self.roster.replaced(before, Actor.KV_MANAGER):
            self._declare_holdings()
        for track in [track for track in self._tracks.values() if track.sequence.gateway not in gateways]:
            self._cancel(track)

    def queue_depth(self) -> int:
        return len(self._tracks)

    def restored(self) -> None:
        self._open_parts()

    def _open_parts(self) -> None:
        plan, state = self.plan, self.state
        ahead_tokens = plan.steps_in_flight * plan.most_step_tokens
        self._allocator = Allocator(plan.model.cache_groups, state.accounts, ahead_tokens)
        self._planner = Planner(plan, state, self._allocator, partial(self.send, Actor.EXECUTOR), self._preempt)
        self._residency = Residency(state.residency, state.queue, state.running, plan.step_sequences)
        tracks = (*state.running, *state.queue.tracks(), *self._residency.in_lobby())
        self._tracks: dict[str, Track] = {track.id: track for track in tracks}

    def _start_over(self) -> None:
        """No page can be trusted. The gateways send everything again."""
        for track_id in self._tracks:
            self.send(Actor.DETOKENIZER, Cancel(track_id))
        self.state.queue, self.state.running, self.state.residency.lobby = Queue(), [], {}
        self.state.accounts = _empty_accounts(self.plan)
        self._open_parts()

    def _enqueue(self, sequence: Sequence) -> None:
        if earlier := self._tracks.get(sequence.id):
            self._remove(earlier)
        self._tracks[sequence.id] = track = Track.of(sequence, float(self.rank(sequence)), self.plan.model)
        self._residency.enter(track)
        job = sequence.job
        begin = Begin(sequence.id, sequence.attempt, sequence.gateway, job.stopping, sequence.output_ids, job.reading)
        self.send(Actor.DETOKENIZER, begin)

    def _admit(self) -> None:
        while (track := self.state.queue.head()) and self._has_room_for(track):
            self.state.queue.admit(track)
            track.move(Stage.MATCHING)
            self._ask_for_match(track)
            insort(self.state.running, track, key=attrgetter("seniority"))

    def _has_room_for(self, newcomer: Track) -> bool:
        state = self.state
        if newcomer.solo and not newcomer.preempted:  # A canary or a suspect: its verdict can't wait for a seat.
            return True
        if len(state.running) >= self.plan.step_sequences:
            return False
        # Alone it always fits, if only in shorter runs.
        return not state.running or self._allocator.can_hold([*state.running, newcomer], state.forecast.final_tokens)

    def _ask_for_match(self, track: Track) -> None:
        self.state.admissions += 1
        track.admission = self.state.admissions
        track.first_admission = track.first_admission or track.admission
        self.send(Actor.KV_MANAGER, match_of(track))

    def _make_ready(self, track: Track) -> None:
        track.move(Stage.READY if self._residency.can_run(track) else Stage.LOADING)

    def _finish_load(self, placed: Placed) -> None:
        self._residency.placed(placed.slot, loaded=not placed.error)
        for track in self._residency.users(placed.slot):
            if placed.error:
                self._remove(track)
                self.send(Actor.DETOKENIZER, Failed(track.id, "internal", placed.error))
            elif track.stage is Stage.LOADING:
                track.move(Stage.READY)

    def _finish_step(self, sampled: Sampled) -> None:
        step = self.state.in_flight.pop(0)
        assert step.number == sampled.step, "the executor runs steps in order"
        count_step(self.state, step, sampled)
        for scores in sampled.scores:
            if (track := self._tracks.get(scores.id)) and 0 < track.first_step <= step.number:
                self.send(Actor.DETOKENIZER, scores)
        samples = {sample.id: sample for sample in sampled.samples}
        tokens: list[Sample] = []
        hits: list[CacheHit] = []
        for run in step.runs:
            track = self._tracks.get(run.id)
            if track is None or not 0 < track.first_step <= step.number:
                continue
            sample = samples.get(run.id)
            if sample is None or sample.token < 0:
                self._finish_without_token(track, run, sample)
                continue
            tokens.append(sample)
            if track.cached_tokens:
                hits.append(CacheHit(track.id, track.cached_tokens))
                track.cached_tokens = 0
            self._take(track, run.count, sample.token)
        for sample in sampled.further:
            if (track := self._tracks.get(sample.id)) and 0 < track.first_step <= step.number:
                tokens.append(sample)
                track.gain_a_token()
                self._take(track, 1, sample.token)
        if tokens:
            self.send(Actor.DETOKENIZER, Tokens(tuple(tokens), tuple(hits)))

    def _take(self, track: Track, count: int, token: int) -> None:
        self._advance(track, count)
        track.tokens.append(token)
        track.solo = False
        if track.computed == track.limit or token in track.stop_ids:
            self.state.forecast.observe(track.produced)
            self._remove(track)

    def _finish_without_token(self, track: Track, run: Run, sample: Sample | None) -> None:
        if sample is None:
            self._advance(track, run.count)
        elif sample.error:
            self._remove(track, spoiled=not sample.dead_end)
            self.send(Actor.DETOKENIZER, Failed(track.id, "invalid" if sample.dead_end else "internal", sample.error))
        else:
            self._advance(track, run.count - 1)
            track.move(Stage.PAUSED)

    def _advance(self, track: Track, count: int) -> None:
        """The executor has written so many more tokens' KV."""
        track.computed += count
        if track.computed % PAGE_TOKENS < count:
            first_page = (track.computed - count) // PAGE_TOKENS
            self.send(Actor.KV_MANAGER, commit := commit_of(track, first_page))
            self._allocator.move_on(track, first_page)
            self.state.queue.charge(track, len(commit.tokens))

    def _preempt(self, track: Track) -> None:
        log.info("preempted", request_id=track.id, tokens=track.computed)
        self.state.preemptions += 1
        self._vacate(track)
        track.preempted = True
        self.state.queue.put_back(track)

    def _cancel(self, track: Track) -> None:
        self._remove(track)
        self.send(Actor.DETOKENIZER, Cancel(track.id))

    def _remove(self, track: Track, *, spoiled: bool = False) -> None:
        del self._tracks[track.id]
        self._residency.leave(track)
        if track.stage is not Stage.WAITING:
            self._vacate(track, spoiled=spoiled)

    def _vacate(self, track: Track, *, spoiled: bool = False) -> None:
        if track.on_executor:
            self.send(Actor.EXECUTOR, Leave(track.id))
        self.send(Actor.KV_MANAGER, Release(track.id, spoiled))
        self.state.running.remove(track)
        self._allocator.empty(track)
        track.admission = track.computed = 0
        track.move(Stage.WAITING)

    def _rewind(self) -> None:
        """The steps in flight are lost. What was acknowledged is still in the arena, unless they changed it."""
        self.state.in_flight.clear()
        self.state.solos_first = True  # Or a step that crashes would keep the canary from ever running.
        for track in self.state.running:
            if track.on_executor:
                self._allocator.rewind(track)
            if track.on_executor or track.stage is Stage.READY:
                self._make_ready(track)

    def _declare_holdings(self) -> None:
        for account in self.state.accounts:
            account.asked = False
        self.state.queue.watch_anew()
        matched = [track for track in self.state.running if track.stage is not Stage.MATCHING]
        sequences = tuple(map(holding_of, matched))
        self.send(Actor.KV_MANAGER, Holdings(self.roster.generation, self._allocator.leased(matched), sequences))
        for track in self.state.running:
            if track.stage is Stage.MATCHING:
                self._ask_for_match(track)


def _empty_accounts(plan: Plan) -> list[Account]:
    return [Account(capacity) for capacity in plan.pool_sizes]
