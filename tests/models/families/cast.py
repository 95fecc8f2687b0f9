"""The simulator's cast, with the real model in place of its toy."""

import random

from msgspec.structs import replace

from greenroom.actors.executor import Executor
from greenroom.actors.runtime.board import Board
from greenroom.actors.tokenizer import Tokenizer
from greenroom.actors.tokenizer.jobs import JobMaker
from greenroom.messages.cast import Actor
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Delta, Failed
from greenroom.messages.speculation import Speculation
from greenroom.models.generation import GenerationDefaults
from greenroom.models.towers.gallery import Supply
from tests.simulation.storm import check_nothing_is_left
from tests.simulation.world import World
from tests.toys import VOCABULARY, ToyEncoder, ToyGuide, check_toy_grammar, fetch_toy_adapter

CONTEXT_TOKENS = 160
NO_MEDIA = Supply()


class _Jobs(JobMaker):
    def __init__(self, plan, spans):
        super().__init__(plan, ToyEncoder(), VOCABULARY, GenerationDefaults())
        self._spans = spans

    def encode(self, request, media=()):
        encoded = super().encode(request)
        return replace(encoded, job=replace(encoded.job, spans=self._spans.get(request.id, ())))


class Cast(World):
    def __init__(self, arena, *, step_tokens, threads=1, pages=None, seats=4, drafter=None, supply=NO_MEDIA):
        """`drafter` makes one from each executor's runner."""
        self._arena, self._drafter, self._supply, self.deltas = arena, drafter, supply, {}
        self.spans = {}  # By request id.
        arena.fill_kv_with_nan()
        plan = Plan(
            served_name="tiny",
            folder="",
            model=arena.info,
            context_tokens=CONTEXT_TOKENS,
            kv_pages=(pages or arena.pages) if arena.info.page_bytes else 0,
            state_slots=arena.slots if arena.info.slot_bytes else 0,
            step_tokens=step_tokens,
            step_sequences=seats,
            threads=threads,
            fingerprint="",
            step_patches=supply.step_patches,
            encoded_tokens=supply.cache_tokens,
            speculation=Speculation(num_speculative_tokens=4) if drafter else Speculation("none"),
        )
        super().__init__(random.Random(0), plan, self._hear_delta)
        self.run_until_quiet()

    def ask(self, requests):
        self.deltas = {request.id: [] for request in requests}
        for request in requests:
            self.turn(self.player(Actor.GATEWAY), request)

    def run_until_tokens(self, count):
        while sum(map(len, self.deltas.values())) < count:
            assert self.advance() or self.tick()

    def answers(self):
        """For each request, each token with its logprobs."""
        self.run_until_quiet(most_events=1_000_000)
        check_nothing_is_left(self)
        scorings = ([delta.scoring for delta in deltas] for deltas in self.deltas.values())
        return [[tuple((x.token, x.logprob) for x in (one.chosen, *one.top)) for one in each] for each in scorings]

    def _hear_delta(self, _, message):
        assert not isinstance(message, Failed), message
        if isinstance(message, Delta):
            self.deltas[message.id].append(message)

    def _build(self, actor, backstage):
        plan = self.plan
        if actor is Actor.TOKENIZER:
            core = Tokenizer(plan, Board(), _Jobs(plan, self.spans), check_toy_grammar)
            core.backstage = backstage
            return core
        if actor is not Actor.EXECUTOR:
            return super()._build(actor, backstage)
        runner = self._arena.runner(
            max_model_len=CONTEXT_TOKENS,
            max_step_tokens=plan.most_step_tokens,
            threads=plan.threads,
            supply=self._supply,
        )
        drafter = self._drafter and self._drafter(runner)
        return Executor(plan, Board(), runner, ToyGuide, fetch_toy_adapter, drafter, backstage=backstage)
