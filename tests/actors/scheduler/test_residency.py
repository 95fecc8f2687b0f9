from greenroom.messages.adapters import Adapter, Place, Placed
from greenroom.messages.cast import Actor, Member, Roster
from greenroom.messages.requests import Cancel, Census, Failed, Load
from greenroom.messages.steps import Join
from tests.actors.scheduler.test_scheduler import Bench


class Adapted(Bench):
    """A request's adapter is the first letter of its name, unless that is "base"."""

    def ask(self, *names, **job):
        for name in names:
            super().ask(name, adapter=None if name.startswith("base") else Adapter(name[0], name[0] * 8), **job)

    def finish_loads(self):
        while loading := [
            n for n, slot in enumerate(self.scheduler.state.residency.slots) if slot.contents == "loading"
        ]:
            self.tell(Placed(loading[0]))

    def started(self):
        return [join.id for join in self.all(Join)]

    def loads(self):
        return "".join(place.digest[0] for place in self.all(Place))

    def run(self, until):
        for _ in range(2000):
            self.finish_loads()
            if until():
                return
            self.finish_step()
        raise AssertionError("it never happened")


def test_streams_go_on_while_an_adapter_loads():
    bench = Adapted(adapter_slots=1)
    bench.ask("a1", "base")
    for _ in range(5):
        bench.finish_step()
    assert (bench.started(), bench.scheduler.state.running[1].produced) == (["base"], 5)
    bench.tell(Placed(0))
    bench.finish_step()
    assert [(join.id, join.terms.adapter) for join in bench.all(Join)] == [("base", None), ("a1", 0)]


def test_the_base_model_passes_requests_that_wait_for_a_slot():
    bench = Adapted(adapter_slots=1, seats=2)
    bench.ask("a1", "b1", "c1", "base")
    bench.tell(Census())
    assert [track.id for track in bench.scheduler.state.running] == ["a1", "base"]
    assert [(load.waiting, load.running_adapters, load.waiting_adapters) for load in bench.all(Load)] == [
        (2, ("a",), ("b", "c"))
    ]


def test_an_adapter_that_is_always_busy_gives_up_its_slot_to_one_that_waits():
    bench = Adapted(adapter_slots=1)
    bench.ask("a0", "b", max_tokens=4)
    for number in range(1, 9):
        bench.finish_loads()
        bench.ask(f"a{number}", max_tokens=4)
        bench.finish_step()
    bench.run(until=lambda: not bench.scheduler.queue_depth())
    assert (bench.started()[:3], bench.loads()) == (["a0", "b", "a1"], "aba")


def test_a_backlog_keeps_its_slot_for_one_round_of_seats():
    bench = Adapted(adapter_slots=1, seats=2)
    bench.ask(*(f"a{number}" for number in range(20)), "b", max_tokens=2)
    bench.run(until=lambda: not bench.scheduler.queue_depth())
    assert bench.started() == ["a0", "a1", "b", *(f"a{number}" for number in range(2, 20))]


def test_hundreds_take_turns_and_each_is_loaded_once():
    bench, names = Adapted(adapter_slots=3), [chr(0x100 + number) for number in range(300)]
    bench.ask(*names, max_tokens=1)
    bench.run(until=lambda: not bench.scheduler.queue_depth())
    assert bench.loads() == "".join(names)


def test_two_are_loaded_at_a_time():
    bench = Adapted(adapter_slots=4)
    bench.ask("a", "b", "c", "d")
    assert bench.loads() == "ab"
    bench.tell(Placed(1))
    assert bench.loads() == "abc"


def test_the_adapter_that_has_been_idle_longest_is_replaced():
    bench = Adapted(adapter_slots=2)
    for name in "a1", "b1", "a2", "c1", "a3", "b2":
        bench.ask(name, max_tokens=1)
        bench.run(until=lambda: not bench.scheduler.queue_depth())
    assert bench.loads() == "abcb"


def test_a_slot_reopens_when_whoever_waited_for_it_hangs_up():
    bench = Adapted(adapter_slots=1)
    bench.ask("a1", "b", "a2")
    bench.tell(Cancel("b"))
    assert [track.id for track in bench.scheduler.state.running] == ["a1", "a2"]


def test_a_failed_load_fails_its_own_requests_and_frees_the_slot():
    bench = Adapted(adapter_slots=1)
    bench.ask("a1", "a2", "b", "base")
    bench.tell(Placed(0, "No memory."))
    assert [(failed.id, failed.reason) for failed in bench.all(Failed)] == [("a1", "No memory."), ("a2", "No memory.")]
    assert (bench.loads(), bench.scheduler.queue_depth()) == ("ab", 2)


def test_a_stream_keeps_its_seat_while_a_new_executor_loads_its_adapter():
    bench = Adapted(adapter_slots=1, seats=1)
    bench.ask("a1", "base")
    bench.run(until=lambda: bench.scheduler.state.running[0].produced)
    bench.tell(Roster(2, tuple(Member(actor, 1 + (actor is Actor.EXECUTOR), actor) for actor in Actor)))
    assert (bench.loads(), bench.scheduler.state.in_flight) == ("aa", [])
    bench.tell(Placed(0))
    assert bench.started() == ["a1", "a1"]
