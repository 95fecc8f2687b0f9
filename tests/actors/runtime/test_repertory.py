"""Which models are loaded, told as stories with no process."""

from pathlib import Path
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from greenroom.actors.runtime.planning import Hardware, make_claim, make_plan
from greenroom.actors.runtime.supervisor.house import Show
from greenroom.actors.runtime.supervisor.repertory import Allow, Phase, Repertory, Stop
from greenroom.messages.config import Options
from greenroom.messages.control import Claim
from tests.toys import toy_plan

LAZY = {"lazy_load": True}
STAYS = {}
SOME = st.lists(st.sampled_from("abcd"), max_size=3)  # `st.text` would first take half a minute to index Unicode.


class Story:
    """Each model is given as its least size and its options."""

    def __init__(self, budget, **models):
        self.sizes = {name: least for name, (least, _) in models.items()}
        options = [Options(name, memory_budget_bytes=budget, **own) for name, (_, own) in models.items()]
        self.repertory = Repertory(options)
        self.bookings = dict(zip(models, self.repertory.bookings, strict=True))
        self.now_s = 0.0
        self.problems = {}

    def review(self, wanted=""):
        self.now_s += 1
        orders = self.repertory.review(set(wanted), self.now_s)
        self.problems |= {order.booking: order.problem for order in orders if isinstance(order, Stop)}
        return [f"{type(order).__name__} {order.booking.options.name}" for order in orders]

    def advance(self, name):
        """Its cast does what comes next."""
        booking = self.bookings[name]
        match booking.phase:
            case Phase.MEASURING:
                self.repertory.claimed(booking, Claim(self.sizes[name] - 1, 1, 1 << 40))
            case Phase.LOADING:
                self.repertory.sized(booking, 1)
                self.repertory.opened(booking, self.now_s)
            case Phase.LEAVING:
                self.repertory.ended(booking, self.now_s, self.problems[booking])

    def settle(self, wanted=""):
        orders = []
        for _ in range(8):
            orders += self.review(wanted)
            for name in self.bookings:
                self.advance(name)
        return orders

    @property
    def loaded(self):
        return "".join(name for name, booking in self.bookings.items() if booking.phase is Phase.SERVING)


def test_a_lazy_model_is_loaded_by_its_first_request_and_the_others_at_once():
    story = Story(100, a=(10, STAYS), b=(10, LAZY))
    assert story.settle() == ["Start a", "Allow a"]
    assert story.settle("b") == ["Start b", "Allow b"]
    assert story.settle() == []


def test_the_least_recently_used_idle_model_makes_room_and_has_gone_before_the_next_is_let_in():
    story = Story(100, a=(40, LAZY), b=(40, LAZY), c=(40, LAZY))
    for name in "aba":
        story.settle(name)
    assert story.review("c") == ["Start c"]
    story.advance("c")
    assert story.review("c") == ["Stop b"]
    assert story.review("c") == []
    story.advance("b")
    assert story.review("c") == ["Allow c"]


def test_a_model_waits_while_the_others_are_busy_and_nothing_is_unloaded_in_vain():
    story = Story(100, a=(70, LAZY), b=(20, LAZY), c=(50, LAZY))
    story.settle("ab")
    assert story.settle("ac") == ["Start c"]
    assert story.settle("bc") == ["Stop a", "Allow c"]


def test_models_that_are_always_busy_take_turns_of_a_tenth_of_the_load_timeout():
    story = Story(100, a=(70, LAZY), b=(70, LAZY))
    story.settle("a")
    turns = []
    for _ in range(100):
        turns += [(order, story.now_s - 9) for order in story.review("ab") if order.startswith("Stop")]
        for name in "ab":
            story.advance(name)
    assert turns == [("Stop a", 30), ("Stop b", 61), ("Stop a", 92)]


def test_an_idle_model_goes_before_a_busy_one_and_one_that_is_being_swapped_stays():
    story = Story(100, a=(40, LAZY), b=(40, LAZY), c=(40, LAZY))
    story.settle("ab")
    story.settle("abc")
    story.now_s += 100
    story.bookings["a"].pins = story.bookings["b"].pins = 1
    assert story.review("ac") == []
    story.bookings["a"].pins = story.bookings["b"].pins = 0
    assert story.review("ac") == ["Stop b"]


def test_a_cast_that_breaks_down_while_serving_is_loaded_again():
    story = Story(100, a=(10, STAYS))
    story.settle()
    story.repertory.ended(story.bookings["a"], story.now_s, "no")
    assert story.settle() == ["Start a", "Allow a"]


def test_a_load_that_nobody_waits_for_any_more_is_given_up():
    story = Story(100, a=(70, LAZY), b=(70, LAZY))
    story.settle("a")
    story.settle("ab")
    assert story.settle("a") == ["Stop b"]
    assert story.bookings["b"].problem is None


def test_a_small_model_does_not_wait_behind_one_that_has_no_room():
    story = Story(100, a=(70, LAZY), b=(70, LAZY), c=(20, LAZY))
    story.settle("a")
    story.settle("ab")
    assert story.settle("abc") == ["Start c", "Allow c"]


def test_a_request_that_comes_as_its_model_leaves_has_it_loaded_again():
    story = Story(100, a=(10, {"idle_timeout": 30}))
    story.settle()
    story.now_s += 20
    story.review("a")
    story.review()
    story.now_s += 28
    assert story.review() == []
    assert story.review() == ["Stop a"]
    assert story.review("a") == []
    assert story.settle("a") == ["Start a", "Allow a"]


def test_a_model_that_can_never_fit_fails_with_the_reason_and_costs_the_others_nothing():
    story = Story(100, a=(500, STAYS), b=(60, STAYS), c=(60, STAYS), d=(30, LAZY))
    assert story.review() == ["Start a", "Start b", "Start c"]
    for name in "abc":
        story.advance(name)
    assert story.review() == ["Stop a", "Allow b", "Stop c"]
    a, c = (story.problems[story.bookings[name]] for name in "ac")
    assert "needs at least 500 bytes, and the budget is 100 bytes: raise --memory-budget-bytes" in a
    assert "models that stay loaded have 60 bytes: give those --lazy-load" in c
    story.settle("d")
    assert story.loaded == "bd"


def test_a_failed_load_is_tried_again_ever_more_slowly_and_a_lazy_one_only_if_it_is_asked_for():
    story = Story(100, a=(10, STAYS), b=(10, LAZY))
    a, b = story.bookings.values()
    story.review("b")
    story.repertory.ended(b, story.now_s, "no")
    waits_s = []
    for _ in range(8):
        story.repertory.ended(a, failed_s := story.now_s, "no")
        while not (orders := story.review()):
            assert a.problem == "no"
        assert orders == ["Start a"]
        waits_s.append(story.now_s - failed_s)
    assert waits_s == [5, 10, 20, 40, 80, 160, 300, 300]
    shown = [Show(booking, Mock(), {}).listing().problem for booking in (a, b)]
    assert (b.problem, shown) == ("no", ["Loading failed: no.", None])  # The start-up goes by the former.
    assert story.review("b") == ["Start b"]


def test_a_replica_needs_room_beside_the_one_that_it_replaces_which_outlasts_a_swap_and_never_returns():
    story = Story(100, a=(40, STAYS))
    story.settle()
    old = story.bookings["a"]
    story.bookings["a"] = new = story.repertory.book(old.options)
    assert story.settle() == ["Start a", "Allow a"]
    story.bookings["a"] = third = story.repertory.book(old.options)
    assert story.settle()[:2] == ["Start a", "Stop a"]
    assert "its other replicas have 80 bytes: raise --memory-budget-bytes" in story.problems[third]
    story.bookings["a"], old.retired, old.pins = old, True, 1
    story.repertory.bookings.remove(third)
    assert story.settle() == []
    old.pins = 0
    assert (story.settle(), story.repertory.bookings) == (["Stop a"], [new])


def test_a_burst_of_requests_for_many_models_starts_only_a_few_at_a_time():
    story = Story(100, **dict.fromkeys("abcdefg", (10, LAZY)))
    assert len(story.review("abcdefg")) == 4
    story.settle("abcdefg")
    assert story.loaded == "abcdefg"


def test_default_caches_share_what_one_model_would_have_had():
    mib = 1 << 20
    model = replace(toy_plan().model, context_tokens=1600, weight_bytes=700 * mib, page_bytes=mib)
    hardware = Hardware(2, 9000 * mib)

    def cache_mib(count):
        repertory = Repertory([Options(str(number)) for number in range(count)])
        for booking, *_ in repertory.review((), 0.0):
            repertory.claimed(booking, make_claim(booking.options, model, hardware))
        allowed = [hardware._replace(allowed_bytes=order.total_bytes) for order in repertory.review((), 0.0)]
        return [make_plan(Options(), Path(), model, "", own).kv_pages for own in allowed]

    assert cache_mib(1) == [make_plan(Options(), Path(), model, "", hardware).kv_pages] == [4000]
    assert cache_mib(3) == [900] * 3


def test_a_replica_that_prefills_is_told_what_its_host_tier_takes_of_the_budget():
    repertory = Repertory([Options(memory_budget_bytes=1 << 30).in_role("prefill")])
    [(booking,)] = repertory.review((), 0.0)
    repertory.claimed(booking, make_claim(booking.options, toy_plan().model, Hardware(2, 8 << 30)))
    [stop] = repertory.review((), 0.0)
    assert "the budget is 1.0 GiB" in stop.problem and "A replica that prefills takes 1.0 GiB" in stop.problem


def test_each_gpu_and_the_host_have_a_budget():
    repertory = Repertory([Options(name) for name in "abcd"])
    for (booking,), gpus in zip(repertory.review((), 0.0), [(), (0, 1), (2, 3), (1,)], strict=True):
        repertory.claimed(booking, Claim(80, 1, 100, gpus))
    orders = repertory.review((), 0.0)
    assert [type(order) for order in orders] == [Allow, Allow, Allow, Stop]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(2, 110), st.sampled_from([LAZY, STAYS, {"idle_timeout": 2}])), min_size=4, max_size=4
    ),
    st.lists(st.tuples(SOME, SOME), max_size=30),
)
def test_whatever_happens_the_budget_holds_and_no_model_in_use_is_unloaded_within_its_turn(models, events):
    story = Story(100, **dict(zip("abcd", models, strict=True)))
    for wanted, advancing in events:
        loaded = story.loaded
        story.review(wanted)
        assert set(loaded) & set(wanted) <= set(story.loaded)
        assert sum(booking.held_bytes for booking in story.bookings.values()) <= 100
        for name in advancing:
            story.advance(name)
