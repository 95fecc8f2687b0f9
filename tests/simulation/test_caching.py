"""Retention, and the order in which waiting requests are admitted, with the whole cast."""

import pytest
from msgspec.structs import replace

from greenroom.actors.scheduler.queue import MOST_PASSES
from greenroom.actors.tokenizer.jobs import JobMaker
from greenroom.messages.cast import Actor
from greenroom.messages.pages import Mark
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Request
from greenroom.models.generation import GenerationDefaults
from tests import toys
from tests.simulation.calm import Calm
from tests.simulation.storm import KINDS


@pytest.mark.parametrize("kinds", sorted(set(KINDS)))
def test_every_kind_of_cache_can_start_from_a_retained_prompt_after_a_flood(kinds):
    calm = Calm(kinds=kinds, pages=16 * len(kinds.split()), seats=1, cached_slots=4)
    kept, plain = calm.prompt(70), calm.prompt(70)
    calm.ask(kept, max_tokens=1, retention_s=300)
    for ids in (plain, *(calm.prompt(70) for _ in range(8))):
        calm.ask(ids, max_tokens=1)
        calm.finish()
    again = [calm.ask(ids + calm.prompt(5), max_tokens=1) for ids in (kept, plain)]
    calm.finish()
    assert [client.deltas[0].cached_tokens for client in again] == [64, 0]


@pytest.mark.parametrize(("share", "marks"), [(1, (Mark(99, 9),)), (0.25, (Mark(32, 9),)), (0, ())])
def test_a_mark_reaches_no_further_than_the_quota_could_hold(share, marks):
    plan = replace(toys.toy_plan(pages=16, kinds="full full"), retention_share=share)
    jobs = JobMaker(plan, toys.ToyEncoder(), toys.VOCABULARY, GenerationDefaults())
    assert jobs.encode(Request("", TokenIds((1,) * 100), Settings(retention_s=9))).job.marks == marks


class Crowd(Calm):
    """One seat, which is taken until all have queued, and one prefix that is cached."""

    def __init__(self, **sizes):
        super().__init__(seats=1, pages=200, **sizes)
        self.cached = self.prompt(65)
        self.ask(self.cached, max_tokens=1)
        self.finish()
        self.world.stalled = {self.world.player(Actor.EXECUTOR)}
        self.ask(self.prompt(3), max_tokens=1)
        self.names = {}

    def join(self, name, ids=None, **settings):
        ids = ids or (self.cached[:64] + self.prompt(3) if name.startswith("warm") else self.prompt(67))
        client = self.ask(ids, **{"max_tokens": 1} | settings)
        self.names[client.request.id] = name
        return client

    def wait(self):
        while self.world.advance():
            pass

    def order(self):
        self.wait()
        served, hear = [], self.world.on_client

        def on_client(gateway, message):
            hear(gateway, message)
            if getattr(message, "finish_reason", None) and message.id in self.names:
                served.append(self.names[message.id])

        self.world.on_client, self.world.stalled = on_client, set()
        self.finish()
        return served


@pytest.mark.parametrize("kinds", ["full", "sliding:18 full", "sliding:18", "recurrent"])
def test_a_request_with_a_cached_prefix_goes_first(kinds):
    crowd = Crowd(kinds=kinds)
    for name in ("cold 1", "cold 2", "warm 1", "warm 2"):
        crowd.join(name)
    assert crowd.order() == ["warm 1", "warm 2", "cold 1", "cold 2"]


def test_a_request_moves_up_when_its_prefix_is_computed_and_by_how_much_of_it():
    crowd = Crowd()
    shared = crowd.prompt(64)
    crowd.join("first", (*shared, 1), priority=-1, max_tokens=20)
    crowd.join("cold")
    crowd.join("half", shared[:32] + crowd.prompt(33))
    crowd.join("whole", (*shared, 2))
    assert crowd.order() == ["first", "whole", "half", "cold"]


def test_a_request_loses_its_lead_when_its_prefix_is_evicted():
    crowd = Crowd(context_tokens=128, kinds=" ".join(["full"] * 25))
    crowd.join("evictor", crowd.prompt(127), priority=-1)
    crowd.join("another", crowd.prompt(127), priority=-1)
    crowd.join("cold")
    crowd.join("warm")
    assert crowd.order()[2:] == ["cold", "warm"]


def test_priority_and_tenants_come_before_warmth():
    crowd = Crowd()
    for number in range(4):
        crowd.join(f"warm {number}", tenant="a")
    crowd.join("urgent", tenant="a", priority=-1)
    crowd.join("other tenant", tenant="b")
    assert set(crowd.order()[:2]) == {"urgent", "other tenant"}


def test_the_first_in_line_is_passed_only_so_often():
    crowd = Crowd()
    for name in ("cold 1", "cold 2", *["warm"] * (2 * MOST_PASSES + 1)):
        crowd.join(name)
    assert crowd.order() == [*["warm"] * MOST_PASSES, "cold 1", *["warm"] * MOST_PASSES, "cold 2", "warm"]


def test_a_request_that_gives_up_is_watched_no_more():
    crowd = Crowd()
    crowd.join("cold")
    client = crowd.join("warm")
    crowd.wait()
    assert client.request.id in crowd.world.player(Actor.KV_MANAGER).core.state.lookout.watched
    crowd.clients.hang_up(client)
    assert crowd.order() == ["cold"]


def test_a_new_kv_manager_is_told_who_waits():
    crowd = Crowd()
    shared = crowd.prompt(64)
    crowd.join("first", (*shared, 1), priority=-1, max_tokens=20)
    crowd.join("cold")
    crowd.join("warm no more")
    crowd.join("second", (*shared, 2))
    crowd.wait()
    crowd.world.kill(crowd.world.player(Actor.KV_MANAGER))
    assert crowd.order() == ["first", "second", "cold", "warm no more"]
