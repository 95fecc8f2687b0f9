"""Where requests go, told as stories with no cast."""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from unittest.mock import Mock

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from greenroom.gateway.http.team import Teams
from greenroom.gateway.replicas.policies import POLICIES, SPARE_LOAD, CacheAware, page_keys
from greenroom.gateway.replicas.replica import Replica
from greenroom.gateway.replicas.router import Router
from greenroom.messages.adapters import Adapter
from greenroom.messages.cast import Roster
from greenroom.messages.media import Medium, Span
from greenroom.messages.prompts import TokenIds
from greenroom.messages.requests import Cancel, Delta, Encoded, Handover, Job, Request, Stopping
from greenroom.messages.sampling import Sampling
from greenroom.messages.speech import Speech
from tests.gateway.http.test_reception import Hall, settle
from tests.toys import toy_plan

PROMPT = TokenIds((1,))
JOB = Job(tuple(range(160)), Sampling(), Stopping(9))


def replicas(count, **changes):
    return [Replica(number, replace(toy_plan(), **changes), Mock()) for number in range(count)]


def router_of(count, policy="cache_aware"):
    router = Router(POLICIES[policy](), Mock())
    for replica in replicas(count):
        router.join(replica)
    return router


def ask(router, *requests, job=JOB):
    """Returns the numbers of the replicas that are to answer them."""
    router.submit(*requests)
    for request in requests:
        router.hear(router.trips[request.id].replica, Encoded(request.id, job))
    return [router.trips[request.id].replica.number for request in requests]


def test_a_lone_replica_gets_its_requests_as_they_are_in_one_turn():
    router, requests = router_of(1), [Request(name, PROMPT, None) for name in "ab"]
    ask(router, *requests)
    router.replicas[0].submit.assert_called_once_with(*requests)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_choices_of_a_prompt_stay_together_and_so_do_the_windows_of_a_recording(policy):
    router = router_of(2, policy)
    choices = [Request(f"{name}{choice}", PROMPT, None, choice=choice) for name in "ab" for choice in range(9)]
    assert ask(router, *choices) == [0] * 9 + [1] * 9
    windows = [Request(f"w{frame}", Speech(Medium("audio", "digest"), frame=frame), None) for frame in range(9)]
    assert [ask(router, window) for window in windows] == [[0]] * 9


def test_a_recording_s_later_windows_are_tokenized_where_its_audio_is():
    router = router_of(2)
    windows = [Request(f"w{frame}", Speech(Medium("audio", "digest"), frame=frame), None) for frame in range(2)]
    assert ask(router, windows[0]) == [0]
    router.submit(windows[1])
    router.replicas[1].submit.assert_not_called()


def test_the_least_loaded_replica_is_chosen_where_round_robin_takes_turns():
    for policy, expected in (("least_loaded", [1, 2, 1, 2]), ("round_robin", [0, 1, 2, 0])):
        router = router_of(3, policy)
        router.replicas[0].running |= {"x", "y"}
        assert ask(router, *(Request(name, PROMPT, None) for name in "abcd")) == expected


def test_a_hot_prefix_gives_way_to_load():
    chosen = ask(router_of(4), *(Request(str(number), PROMPT, None) for number in range(36)))
    assert chosen[: SPARE_LOAD + 2] == [0] * (SPARE_LOAD + 1) + [1]
    assert sorted(Counter(chosen).values()) == [9] * 4


def test_a_long_system_prompt_comes_to_be_cached_everywhere_even_with_no_load():
    policy, four = CacheAware(), replicas(4)
    jobs = (replace(JOB, prompt_ids=JOB.prompt_ids * 4 + (number,) * 160) for number in range(400))
    chosen = [policy.choose(job, four).number for job in jobs]
    assert set(chosen[:20]) == {0} and sorted(Counter(chosen[-100:]).values()) == [25] * 4


def test_a_chat_stays_with_its_history_after_another_s_long_prompt_and_a_new_one_goes_elsewhere():
    policy, pair = CacheAware(), replicas(2, kv_pages=4096)
    system = JOB.prompt_ids
    prompts = (system + (1,) * 40, system + (2,) * 32_000, system + (1,) * 90, system + (3,) * 40)
    assert [policy.choose(replace(JOB, prompt_ids=ids), pair).number for ids in prompts] == [0, 0, 0, 1]


def test_a_salt_an_adapter_or_an_image_makes_another_prefix():
    images = [{"spans": (Span(35, 20, digest=digest),)} for digest in "ab"]
    changes = ({}, {"cache_salt": "a"}, {"adapter": Adapter("x", "a")}, {"adapter": Adapter("x", "b")}, *images)
    keys = [page_keys(replace(JOB, **change)) for change in changes]
    assert [len(set(page)) for page in zip(*keys, strict=True)] == [4, 4] + [6] * 8


def test_gateways_that_share_replicas_send_a_chat_s_turns_to_one_with_no_word_between_them():
    system, eight = JOB.prompt_ids, replicas(8, kv_pages=4096)
    for replica in eight:
        replica.gateways = 2
    policies = [CacheAware(), CacheAware()]
    for index, policy in enumerate(policies):
        policy.choose(replace(JOB, prompt_ids=system + (100 + index,) * 40), eight)

    def home(chat, turn):
        return policies[turn].choose(replace(JOB, prompt_ids=system + (chat,) * 40 * (turn + 1)), eight).number

    homes = [home(chat, 0) for chat in range(40)]
    assert [home(chat, 1) for chat in range(40)] == homes and len(set(homes)) == 8


def test_another_process_works_out_the_same_keys():
    job = replace(JOB, cache_salt="a", spans=(Span(35, 20, digest="b"),))
    program = (
        "import sys, msgspec; from greenroom.gateway.replicas.policies import Job, page_keys;"
        "print(page_keys(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Job)))"
    )
    variables = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-P", "-c", program], input=msgpack.encode(job), env=variables)
    assert printed.decode().strip() == str(page_keys(job))


def test_no_more_is_remembered_than_a_replica_can_cache_and_nothing_of_one_that_has_gone():
    policy, pair = CacheAware(), replicas(2)
    for salt in range(50):
        policy.choose(replace(JOB, cache_salt=str(salt)), pair)
    policy.forget(pair[0])
    assert [len(shadow.pages) for shadow in policy.shadows.values()] == [toy_plan().kv_pages]


def test_many_replicas_share_what_a_gateway_may_remember(monkeypatch):
    monkeypatch.setattr("greenroom.gateway.replicas.policies.MOST_PAGES_IN_ALL", 100)
    policy, four = CacheAware(), replicas(4, kv_pages=4096)
    for salt in range(50):
        policy.choose(replace(JOB, cache_salt=str(salt)), four)
    assert [len(shadow.pages) for shadow in policy.shadows.values()] == [25] * 4


def test_a_request_moves_with_what_was_delivered_and_again_only_after_another_token():
    router, request = router_of(3), Request("a", PROMPT, None)
    first, second, third = router.replicas
    ask(router, request)
    router.hear(first, Delta("a", 1, 0, 5, 0, "Hi"))
    router.hear(first, Roster(stalled=True))
    router.hear(first, Delta("a", 1, 1, 6, 2, " late"))
    first.submit.assert_called_with(Cancel("a"))
    second.submit.assert_called_once_with(Handover("a", request, JOB, (5,), 2))
    router.hear(second, Roster(stalled=True))
    third.submit.assert_not_called()
    router.hear(second, Delta("a", 1, 1, 6, 2, " you"))
    router.hear(second, Roster(problem="The executor keeps crashing."))
    third.submit.assert_called_once_with(Handover("a", request, JOB, (5, 6), 6))


async def test_a_replica_of_another_fingerprint_gets_new_requests_and_takes_over_none(tmp_path):
    hall = Hall(tmp_path)
    teams, (old,), (new,) = Teams(hall.reception), replicas(1), replicas(1, fingerprint="new")
    desks = [Mock(**{"plan.served_name": "a", "exchange.router": router_of(0)}) for _ in range(2)]
    team = teams.join(old, lambda: desks[0])
    ask(team.router, Request("a", PROMPT, None))
    teams.join(new, lambda: desks[1])
    await hall.bill("a", status="loaded", task="generate")
    team.router.hear(old, Roster(stalled=True))
    assert await (await hall.ask("a")) is desks[1]
    new.submit.assert_not_called()


async def test_a_replica_drains_once_it_is_idle_and_the_last_once_its_desk_is_empty(tmp_path):
    hall, finish = Hall(tmp_path), asyncio.Event()
    teams, pair = Teams(hall.reception), replicas(2)
    desk = Mock(**{"plan.served_name": "a", "exchange.router": router_of(0)})
    team, _ = (teams.join(replica, lambda: desk) for replica in pair)
    await hall.bill("a", status="loaded", task="generate")
    await hall.ask("a", until=finish)
    assert ask(team.router, Request("early", PROMPT, None)) == [0]
    draining = asyncio.create_task(team.drain(pair[0]))
    await settle()
    assert ask(team.router, Request("late", PROMPT, None)) == [1] and not draining.done()
    team.router.submit(Cancel("early"), Cancel("late"))
    await draining
    team.remove(pair[0])
    draining = asyncio.create_task(team.drain(pair[1]))
    await settle()
    assert not (draining.done() or hall.reception.desks)
    finish.set()
    await draining
