"""How busy the stages of a pipeline are, with the real cores of the hot loop and a made-up clock."""

import heapq
import random
from collections import defaultdict
from itertools import count

import pytest

from greenroom.actors.executor import Executor
from greenroom.actors.kv_manager import KvManager
from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.scheduler import Scheduler
from greenroom.kernels.step import Pick
from greenroom.messages.cast import Actor, Member, Roster
from greenroom.messages.requests import Cancel, Job, Sequence, Stopping
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Grammar, Rules, Step, Tokens
from tests import toys

PASS_MS, TOKEN_MS, HOP_MS = 10, 0.25, 1  # For each stage, and for each message.
STEP_TOKENS = 64


class Belt(Backstage):
    """The cast, and also its executor's model and threads. No mask is ever ready.

    With `inline`, as on a CPU, the first stage runs within `launch`.
    """

    adapters = None

    def __init__(self, stages, *, inline=True, **sizes):
        super().__init__()
        sizes = {"pages": 2000, "context_tokens": 8000, "step_tokens": STEP_TOKENS, "seats": 32, **sizes}
        plan = toys.toy_plan(stages=stages, **sizes)
        executor = Executor(plan, Board(), self, toys.ToyGuide, toys.fetch_toy_adapter, backstage=self)
        self.scheduler = Scheduler(plan, Board())
        self.now_ms, self.steps, self.token_times_ms = 0, [], defaultdict(list)
        self._cores = {core.actor: core for core in (self.scheduler, KvManager(plan, Board()), executor)}
        self._inline, self._due, self._order, self._rng = inline, [], count(), random.Random(0)
        self._work = [[(0, 0)] for _ in range(stages)]  # When each stage began and ended each pass.
        self._free_ms = dict.fromkeys(self._cores, 0)
        self._turn_ms = 0
        for actor in self._cores:
            self._post(0, actor, [Roster(1, tuple(Member(actor, 1, "") for actor in Actor))])

    def launch(self, chunks):
        ready_ms, length_ms = self._turn_ms, PASS_MS + TOKEN_MS * sum(len(chunk.tokens) for chunk in chunks)
        for work in self._work:
            start_ms = max(ready_ms, work[-1][1])
            work.append((start_ms, ready_ms := start_ms + length_ms))
        self._turn_ms = self._work[0][-1][1] if self._inline else self._turn_ms

        def wait():
            self._turn_ms = max(self._turn_ms, ready_ms)
            return [chunk.sampling and Pick(1, None) for chunk in chunks]

        return wait

    def watch(self, wait, news):
        self._post(max(self._turn_ms, self._work[-1][-1][1]), Actor.EXECUTOR, [news])
        return wait

    def ask(self, name, prompt_tokens=4, max_tokens=1000, **job):
        job = Job(tuple(self._rng.choices(range(20), k=prompt_tokens)), Sampling(), Stopping(max_tokens), **job)
        self._post(self.now_ms, Actor.SCHEDULER, [Sequence(str(name), 1, 1, next(self._order), job)])

    def cancel(self, name):
        self._post(self.now_ms, Actor.SCHEDULER, [Cancel(str(name))])

    def run(self, length_ms):
        """Returns the share of that time for which the least busy stage was busy."""
        start_ms, self.now_ms = self.now_ms, self.now_ms + length_ms
        while self._due and self._due[0][0] < self.now_ms:
            self._turn(*heapq.heappop(self._due))
        spans = ([min(end, self.now_ms) - max(begin, start_ms) for begin, end in work] for work in self._work)
        return min(sum(max(0, span) for span in own) for own in spans) / length_ms

    def _post(self, time_ms, actor, messages):
        heapq.heappush(self._due, (time_ms, next(self._order), actor, messages))

    def _turn(self, time_ms, _, actor, messages):
        self._turn_ms, posts = max(time_ms, self._free_ms[actor]), defaultdict(list)
        for to, message, _ in self._cores[actor].handle(*messages):
            posts[to].append(message)
            self.steps += [message] if isinstance(message, Step) else []
            for sample in message.samples if isinstance(message, Tokens) else ():
                self.token_times_ms[sample.id].append(self._turn_ms)
        self._free_ms[actor] = self._turn_ms
        for to in filter(self._cores.__contains__, posts):
            self._post(self._turn_ms + HOP_MS, to, posts[to])


EVERY_PIPELINE = pytest.mark.parametrize(("stages", "inline"), [(2, True), (2, False), (4, True), (4, False)])


@EVERY_PIPELINE
@pytest.mark.parametrize("streams", [4, 5, 19])
def test_streams_are_split_evenly_and_keep_every_stage_busy(stages, inline, streams):
    belt = Belt(stages, inline=inline)
    for name in range(streams):
        belt.ask(name)
    belt.run(300)
    assert belt.run(1000) > 0.97
    assert {len(step.runs) for step in belt.steps[-20:]} == {streams // stages, -(-streams // stages)}


@EVERY_PIPELINE
def test_the_steps_even_out_when_all_the_streams_of_one_leave_and_when_others_come(stages, inline):
    belt = Belt(stages, inline=inline)
    for name in range(16):
        belt.ask(name)
    belt.run(300)
    for run in belt.steps[-1].runs:
        belt.cancel(run.id)
    belt.run(200)
    assert belt.run(500) > 0.97
    assert {len(step.runs) for step in belt.steps[-20:]} == {(16 - 16 // stages) // stages}
    for name in range(16 // stages):
        belt.ask(f"late {name}")
    assert belt.run(500) > 0.9
    assert {len(step.runs) for step in belt.steps[-20:]} == {16 // stages}


@EVERY_PIPELINE
@pytest.mark.parametrize("kinds", ["full", "sliding:40", "full recurrent"])
@pytest.mark.parametrize("streams", [0, 1, 6])
def test_the_chunks_of_a_long_prompt_follow_each_other_and_streams_keep_their_pace(stages, inline, kinds, streams):
    belt = Belt(stages, inline=inline, kinds=kinds)
    for name in range(streams):
        belt.ask(name)
    belt.ask("long", prompt_tokens=7000)
    belt.run(400)
    assert belt.run(1000) > 0.97
    for name in range(streams):
        assert sum(run.id == str(name) for step in belt.steps[-24:] for run in step.runs) == 24 // stages


def test_a_prompt_that_one_step_could_hold_still_uses_the_stages_together():
    belt = Belt(4, step_tokens=1024)
    belt.ask("short", prompt_tokens=1000, max_tokens=1)
    belt.run(2000)
    assert belt.token_times_ms["short"][0] < 0.5 * 4 * (PASS_MS + 1000 * TOKEN_MS)


def test_a_newcomer_starts_at_once_while_the_only_stream_is_on_a_later_stage():
    belt = Belt(4)
    belt.ask("stream")
    belt.run(HOP_MS * 5 + PASS_MS * 1.5)
    belt.ask("newcomer")
    asked_ms = belt.now_ms
    belt.run(200)
    assert belt.token_times_ms["newcomer"][0] - asked_ms <= 4 * (PASS_MS + 4 * TOKEN_MS) + 5 * HOP_MS


def test_a_sequence_that_pauses_for_its_grammar_leaves_the_stages_busy():
    belt = Belt(4)
    for name in range(8):
        belt.ask(name)
    belt.run(300)
    belt.ask("paused", rules=Rules(Grammar("toy", ())))
    assert belt.run(200) > 0.97
    assert "paused" in [run.id for step in belt.steps for run in step.runs]
    assert "paused" not in belt.token_times_ms


def test_a_prompt_takes_no_slot_of_recurrent_state_that_another_seat_needs():
    belt = Belt(4, kinds="recurrent", seats=3, cached_slots=0)
    for name in range(3):
        belt.ask(name, prompt_tokens=1000 if name else 2000, max_tokens=1)
    belt.run(10_000)
    assert len(belt.token_times_ms) == 3
    assert not belt.scheduler.state.preemptions
