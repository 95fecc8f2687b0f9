import pytest

from greenroom.actors.kv_manager import KvManager
from greenroom.actors.runtime.board import Board
from greenroom.messages.cast import Actor, Member, Roster
from greenroom.messages.model import Pool
from greenroom.messages.pages import Commit, Grant, Holding, Holdings, Match, Release, Want
from greenroom.messages.tiers import Copied, Filed
from tests.toys import toy_plan

A, B, C = (1,) * 16, (2,) * 16, (3,) * 16
LAST = (9,)


class Bench:
    def __init__(self, pages=8, kinds="full", tiers=""):
        self.manager = KvManager(toy_plan(pages=pages, kinds=kinds, tiers=tiers), Board())

    def tell(self, message):
        sends = self.manager.handle(message)
        self.manager.audit()
        return [send.message for send in sends]

    def lease(self, count):
        return self.tell(Want(count))[0].pages

    def match(self, name, tokens, salt=""):
        (matched,) = self.tell(Match(name, 1, tokens, salt))
        return matched.pages[0]

    def run(self, tokens, salt="", spoiled=False):
        """A sequence's whole life. Returns the pages that it found, and those that it filled."""
        found = self.match("passing", tokens + LAST, salt)
        filled = self.lease(len(tokens) // 16 - len(found))
        self.tell(Commit("passing", tokens[16 * len(found) :], (filled,)))
        self.tell(Release("passing", spoiled))
        return found, filled


def test_a_sequence_finds_the_pages_of_its_longest_cached_prefix():
    bench = Bench()
    _, pages = bench.run(A + B + C)
    assert bench.match("fork", A + B + A + LAST) == pages[:2]
    assert bench.match("elsewhere", B + C + LAST) == ()


def test_a_match_leaves_the_last_token_to_compute():
    bench = Bench()
    _, pages = bench.run(A + B)
    assert bench.match("same", A + B) == pages[:1]


def test_pages_are_shared_within_a_salt_only():
    bench = Bench()
    assert [len(bench.run(A, salt)[0]) for salt in ("a", "b", "", "a")] == [0, 0, 0, 1]


def test_the_least_recently_used_tips_are_evicted_first():
    bench = Bench(pages=4)
    _, older = bench.run(A + B)
    _, newer = bench.run(B + C)
    bench.run(A + B)
    assert bench.lease(3) == (newer[1], newer[0], older[1])


def test_held_pages_are_never_granted():
    bench = Bench(pages=3)
    _, pages = bench.run(A + B)
    bench.match("holder", A + LAST)
    assert set(bench.lease(3)) == {0, 1, 2} - {pages[0]}


def test_a_match_waits_for_a_prefix_that_another_sequence_is_computing():
    bench = Bench()
    bench.match("first", A + LAST)
    assert bench.tell(Match("second", 1, A + B)) == []
    pages = bench.lease(1)
    (matched,) = bench.tell(Commit("first", A, (pages,)))
    assert (matched.id, matched.pages) == ("second", (pages,))


def test_a_waiting_match_goes_on_alone_if_the_other_sequence_leaves():
    bench = Bench()
    bench.match("first", A + LAST)
    bench.tell(Match("second", 1, A + B))
    (matched,) = bench.tell(Release("first"))
    assert (matched.id, matched.pages) == ("second", ((),))


def test_the_pages_of_a_failed_sequence_are_not_served_again():
    bench = Bench()
    bench.run(A + B, spoiled=True)
    assert bench.match("again", A + B + LAST) == ()


def test_a_new_manager_learns_what_is_taken_from_the_holdings():
    bench = Bench(pages=6)
    bench.tell(Holdings(0, leased=((4,), ()), sequences=(Holding("running", A + B + LAST, "", ((3, 1),)),)))
    assert bench.match("newcomer", A + LAST) == (3,)
    assert set(bench.lease(6)) == {0, 2, 5}


def test_the_audit_notices_a_page_with_two_owners():
    bench = Bench()
    bench.manager.state.stocks[Pool.PAGES].free += bench.lease(1)
    with pytest.raises(AssertionError, match="one owner"):
        bench.manager.audit()


def test_a_match_is_the_longest_prefix_that_every_group_can_start_from():
    bench = Bench(kinds="sliding:16 recurrent")
    for message in (Match("first", 1, A + LAST), Want(4), Want(4, Pool.SLOTS)):
        bench.tell(message)
    for page, tokens in enumerate((A, B, C, A)):
        bench.tell(Commit("first", tokens, ((page,), (page,))))
    bench.tell(Release("first"))
    pages, slots = bench.manager.state.stocks
    pages.free += pages.tree.prune(key for key, page in list(pages.tree.idle.items()) if page == 2)
    assert sorted(slots.tree.idle.values()) == [0, 2, 3]  # The second checkpoint was only for its own recovery.
    # The window reaches two pages, where there is no checkpoint.
    (matched,) = bench.tell(Match("second", 1, A + B + C + A + LAST))
    assert matched.pages == ((0,), (0,))


def test_a_checkpoint_that_another_sequence_started_from_is_not_forgotten():
    bench = Bench(kinds="recurrent")
    bench.tell(Match("first", 1, LAST))
    bench.tell(Want(4, Pool.SLOTS))
    bench.tell(Commit("first", A, ((0,),)))
    bench.match("second", A + LAST)
    bench.tell(Release("second"))
    for slot in (1, 2, 3):
        bench.tell(Commit("first", B, ((slot,),)))
    assert bench.match("third", A + B + LAST) == (0,)


def test_the_audit_notices_a_slot_with_two_owners():
    bench = Bench(kinds="full recurrent")
    bench.manager.state.stocks[Pool.SLOTS].free += bench.tell(Want(1, Pool.SLOTS))[0].pages
    with pytest.raises(AssertionError, match="one owner"):
        bench.manager.audit()


@pytest.mark.parametrize("replaced", [False, True])
def test_what_waited_for_a_restore_is_answered_only_to_the_scheduler_that_asked(replaced):
    bench = Bench(pages=2, tiers="disk")
    bench.tell(Roster(1, (Member(Actor.SCHEDULER, 1, ""),)))
    (fence,) = bench.tell(Holdings(0, ((), ()), ()))
    bench.tell(Copied(fence.ticket))
    (seek,) = bench.tell(Match("a", 1, A + B + LAST, ""))
    (read,) = bench.tell(Filed(seek.ticket, seek.keys))
    (copy,) = bench.tell(Filed(read.ticket, read.keys))
    assert not [message for message in bench.tell(Want(2)) if isinstance(message, Grant)]
    bench.tell(Roster(2, (Member(Actor.SCHEDULER, 1 + replaced, ""),)))
    assert any(isinstance(message, Grant) for message in bench.tell(Copied(copy.ticket))) != replaced
