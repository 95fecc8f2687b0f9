"""Multi-turn chat through the real router, schedulers and KV managers, with a made-up clock and no model."""

import heapq
import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from greenroom.actors.kv_manager import KvManager
from greenroom.actors.runtime.board import Board
from greenroom.actors.scheduler import Scheduler
from greenroom.gateway.replicas.policies import POLICIES
from greenroom.gateway.replicas.replica import Replica
from greenroom.gateway.replicas.router import Router
from greenroom.messages.cast import Actor, Member, Roster
from greenroom.messages.model import PAGE_TOKENS, CacheGroup, ModelInfo
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import TokenIds
from greenroom.messages.requests import Delta, Encoded, Job, Request, Sequence, Stopping
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Sample, Sampled, Step, Tokens

SEATS, STEP_TOKENS = 8, 2048  # Of each replica.
STEP_S, TOKEN_S = 0.02, 0.0002
ANSWER = 7  # The one token that the model says.


class Workload(NamedTuple):
    users: int = 48  # Each starts another chat as soon as its last is over.
    requests: int = 2000
    system_prompts: int = 4
    system_tokens: int = 512
    turns: tuple[int, int] = (3, 12)
    turn_tokens: tuple[int, int] = (50, 350)
    answer_tokens: int = 32
    pause_s: float = 4.0  # Between an answer and the next turn, on average.
    cache_tokens: int = 16_384  # Of each replica.
    replicas: int = 4
    gateways: int = 1  # Each turn goes to any, and each knows only what it has sent.

    @property
    def context_tokens(self):
        return self.system_tokens + self.turns[1] * (self.turn_tokens[1] + self.answer_tokens)


class Outcome(NamedTuple):
    hit_rate: float
    largest_share: float  # Of the requests, that any one replica had.


def run_chats(workload, policy, seed=0):
    """With no policy there is one cast, with the cache, the seats and the speed of all the replicas."""
    site = Site(workload, policy or "round_robin", workload.replicas if policy else 1, seed)
    while site.due:
        site.now_s, _, deed = heapq.heappop(site.due)
        deed()
    assert site.served.total() == workload.requests and not any(router.trips for router in site.routers)
    return Outcome(site.cached_tokens / site.prompt_tokens, max(site.served.values()) / workload.requests)


@dataclass
class Call:
    user: int
    job: Job
    turns_left: int
    gateway: int
    tokens: int = 0


class Site:
    def __init__(self, workload, policy, casts, seed):
        self.workload = workload
        self.now_s = self.cached_tokens = self.prompt_tokens = 0
        self.due, self.calls, self.served, self._order = [], {}, Counter(), count()
        self.routers = [Router(POLICIES[policy](), self._hear) for _ in range(workload.gateways)]
        for number in range(casts):
            for router, replica in zip(self.routers, Cast(self, number, workload.replicas // casts).views, strict=True):
                router.join(replica)
        self._balancer = random.Random(seed)
        self._rngs = [random.Random(f"{seed} {user}") for user in range(workload.users)]
        for user in range(workload.users):
            self._think(user, (), 0)

    def after(self, delay_s, deed):
        heapq.heappush(self.due, (self.now_s + delay_s, next(self._order), deed))

    def _think(self, user, history, turns_left):
        rng, workload = self._rngs[user], self.workload
        if not turns_left:
            history = (rng.randrange(workload.system_prompts),) * workload.system_tokens
            turns_left = rng.randint(*workload.turns)
        prompt = (*history, *rng.randbytes(rng.randint(*workload.turn_tokens)))
        gateway = self._balancer.randrange(workload.gateways)
        call = Call(user, Job(prompt, Sampling(), Stopping(workload.answer_tokens)), turns_left - 1, gateway)
        self.after(rng.expovariate(1 / workload.pause_s), partial(self._ask, call))

    def _ask(self, call):
        if len(self.calls) < self.workload.requests:
            self.calls[name := str(len(self.calls))] = call
            self.prompt_tokens += len(call.job.prompt_ids)
            request = Request(name, TokenIds(call.job.prompt_ids), None, arrived_ns=int(self.now_s * 1e9))
            self.routers[call.gateway].submit(request)

    def _hear(self, message):
        if isinstance(message, Delta) and message.finish_reason:
            call = self.calls[message.id]
            self._think(call.user, call.job.prompt_ids + (ANSWER,) * call.tokens, call.turns_left)


class Cast:
    def __init__(self, site, number, size):
        context_tokens, pages = site.workload.context_tokens, size * site.workload.cache_tokens // PAGE_TOKENS
        model = ModelInfo("None", "float32", 256, context_tokens, (CacheGroup("full", (0,)),), 1, 1, "", "", "")
        plan = Plan("", "", model, context_tokens, pages, size * STEP_TOKENS, size * SEATS, 1, "")
        self.views = [Replica(number, plan, self._submit, gateways=len(site.routers)) for _ in site.routers]
        self._site, self._number, self._size, self._steps = site, number, size, deque()
        self._cores = {core.actor: core for core in (Scheduler(plan, Board()), KvManager(plan, Board()))}
        for actor in self._cores:
            self._tell(actor, Roster(1, tuple(Member(actor, 1, "") for actor in Actor)))

    def _submit(self, message):
        job = self._site.calls[message.id].job
        if isinstance(message, Request) or message.job:
            self._site.served[self._number] += 1
            self._tell(Actor.SCHEDULER, Sequence(message.id, 1, 1, int(self._site.now_s * 1e9), job))
        else:
            self._answer(Encoded(message.id, job))

    def _answer(self, message):
        gateway = self._site.calls[message.id].gateway
        self._site.routers[gateway].hear(self.views[gateway], message)

    def _tell(self, actor, message):
        mail = deque([(actor, message)])
        while mail:
            actor, message = mail.popleft()
            if actor in self._cores:
                mail += [(send.to, send.message) for send in self._cores[actor].handle(message)]
            elif isinstance(message, Step):
                self._steps.append(message)
                if len(self._steps) == 1:
                    self._begin_step()
            elif isinstance(message, Tokens):
                self._pass_on(message)

    def _begin_step(self):
        self._site.after(STEP_S + TOKEN_S * sum(run.count for run in self._steps[0].runs) / self._size, self._end_step)

    def _end_step(self):
        step, calls = self._steps.popleft(), self._site.calls
        if self._steps:
            self._begin_step()
        sampling = [run.id for run in step.runs if run.start + run.count >= len(calls[run.id].job.prompt_ids)]
        self._tell(Actor.SCHEDULER, Sampled(step.number, tuple(Sample(name, ANSWER) for name in sampling)))

    def _pass_on(self, tokens):
        site, hits = self._site, {hit.id: hit.tokens for hit in tokens.hits}
        for sample in tokens.samples:
            call = site.calls[sample.id]
            site.cached_tokens += 0 if call.tokens else hits.get(sample.id, 0)
            call.tokens += 1
            reason = call.job.stopping.reason(ANSWER, call.tokens)
            self._answer(Delta(sample.id, 1, call.tokens - 1, ANSWER, 0, "", finish_reason=reason))
