"""Eviction policies and retention."""

import random

import pytest
from msgspec.structs import replace

from greenroom.actors.kv_manager import KvManager
from greenroom.actors.kv_manager.eviction import POLICIES, Lineup, Usage
from greenroom.actors.runtime.board import Board
from greenroom.messages.pages import Commit, Holding, Holdings, Interest, Mark, Match, Release, Want
from tests.toys import toy_plan


class Cache:
    """A prompt is a string, with a letter for each page."""

    def __init__(self, pages, policy="lru", share=0.5):
        plan = replace(toy_plan(pages=pages), eviction_policy=policy, retention_share=share)
        self.manager = KvManager(plan, Board())
        self.now_s = 0
        self.floods = 0

    def tell(self, message):
        sends = self.manager.handle(message)
        self.manager.audit()
        return sends[0].message if sends else None

    def run(self, prompt, keep=None, tenant="", priority=0):
        """`keep` gives TTLs by counts of pages. Returns how many pages were cached."""
        tokens, marks = tokens_of(prompt), tuple(Mark(16 * pages, ttl_s) for pages, ttl_s in (keep or {}).items())
        interest = Interest(tenant, priority, self.now_s * 10**9, marks)
        found = len(self.tell(Match("it", 1, (*tokens, 0), "", interest)).pages[0])
        pages = self.tell(Want(len(prompt) - found)).pages
        assert len(pages) == len(prompt) - found, "a running request was refused a page"
        self.tell(Commit("it", tokens[16 * found :], (pages,)))
        self.tell(Release("it"))
        return found

    def flood(self, pages=None):
        for _ in range(pages or self.manager.plan.kv_pages):
            self.floods += 1
            self.run(chr(1000 + self.floods))


def tokens_of(prompt):
    return tuple(ord(letter) for letter in prompt for _ in range(16))


@pytest.mark.parametrize(("policy", "victim"), [("lru", "a"), ("lfu", "b"), ("priority", "c")])
def test_each_policy_picks_its_own_victim(policy, victim):
    def is_cached(prompt):
        cache = Cache(3, policy)
        for name, priority in (("a", 0), ("a", 5), ("b", 0), ("c", 1), ("c", 1), ("d", 0)):
            cache.run(name, priority=priority)
        return cache.run(prompt)

    assert [prompt for prompt in "abc" if not is_cached(prompt)] == [victim]


def test_what_was_popular_long_ago_goes_in_the_end():
    cache = Cache(2, "lfu")
    for _ in range(5):
        cache.run("a")
    cache.flood(3)
    assert cache.run("a") == 1
    cache.flood(10)
    assert cache.run("a") == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_whatever_is_asked_pages_go_from_the_tips_and_a_snapshot_changes_nothing(policy):
    """The audit after each message checks the order and the quota."""
    rng, steady, restored = random.Random(0), Cache(12, policy), Cache(12, policy)
    for _ in range(150):
        prompt = "".join(rng.choices("ab", k=rng.randint(1, 7)))
        keep = {rng.randint(1, 8): rng.choice((5, 30)) for _ in range(rng.randrange(3))}
        steady.now_s = restored.now_s = steady.now_s + rng.randint(-2, 6)
        asked = prompt, keep, rng.choice("xyz"), rng.randint(-2, 2)
        assert steady.run(*asked) == restored.run(*asked)
        restored.manager.restore(restored.manager.snapshot())
    assert steady.manager.state == restored.manager.state


def test_a_lineup_forgets_places_that_are_out_of_date():
    lineup = Lineup()
    for number in range(1000):
        lineup.add(b"%d" % (number % 5), Usage())
    assert len(lineup.heap) <= 10
    assert [lineup.pop() for _ in range(5)] == [b"0", b"1", b"2", b"3", b"4"]


@pytest.mark.parametrize("policy", POLICIES)
def test_the_marked_part_of_a_prompt_outlasts_other_traffic(policy):
    cache = Cache(8, policy)
    cache.run("abcd", {2: 300}, priority=1)
    cache.flood(20)
    assert cache.run("abcd") == 2


def test_each_mark_ends_after_its_own_ttl():
    cache = Cache(8)
    cache.run("abcd", {1: 3600, 3: 300})
    found = []
    for wait_s in (300, 301, 3601):
        cache.now_s += wait_s
        cache.flood()
        found.append(cache.run("abcd"))
    assert found == [3, 1, 0]


@pytest.mark.parametrize(("user", "found"), [("owner", 2), ("stranger", 0)])
def test_a_use_by_the_same_tenant_starts_the_ttl_again(user, found):
    cache = Cache(8)
    cache.run("ab", {2: 300}, "owner")
    cache.now_s = 200
    cache.run("ab", tenant=user)
    cache.now_s = 400
    cache.flood()
    assert cache.run("ab") == found


def test_a_running_request_gets_retained_pages_if_there_are_no_others():
    cache = Cache(4, share=1)
    cache.run("abcd", {4: 300})
    cache.run("xyz")
    assert cache.run("abcd") == 1


def test_over_the_quota_the_tenant_with_the_most_gives_up_its_oldest():
    cache = Cache(16)
    cache.run("abc", {3: 300}, "modest")
    for prompt in ("defg", "hijk", "lmno"):
        cache.run(prompt, {4: 86400}, "greedy")
    cache.flood()
    assert [cache.run(prompt) for prompt in ("abc", "lmno", "hijk", "defg")] == [3, 4, 1, 0]


def test_a_newcomer_gets_an_equal_share_of_a_full_quota():
    cache = Cache(16)
    cache.run("abcdefgh", {8: 86400}, "first")
    cache.run("ijklmnop", {8: 300}, "second")
    cache.flood()
    assert [cache.run(prompt) for prompt in ("abcdefgh", "ijklmnop")] == [4, 4]


def test_a_new_manager_keeps_the_marks_of_running_sequences():
    cache = Cache(4)
    holding = Holding("running", (*tokens_of("ab"), 0), "", ((0, 1),), Interest(marks=(Mark(16, 300),)))
    cache.tell(Holdings(0, ((), ()), (holding,)))
    cache.tell(Release("running"))
    cache.flood()
    assert cache.run("ab") == 1
