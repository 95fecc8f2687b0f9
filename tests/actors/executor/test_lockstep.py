"""Replicas as threads. A pass is a barrier, which nothing gets through unless every replica takes part."""

import random
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from greenroom.actors.executor import lockstep
from greenroom.actors.executor.lockstep import Bid, Lockstep, Turns
from greenroom.actors.runtime.board import Board
from greenroom.kernels.peers import PeerLost
from greenroom.messages.cast import Suspect
from greenroom.messages.layout import Layout, Rank

STUCK_S = 60


class Replica:
    """Its lockstep's peers, model and core. A chunk is a request's id, which is also its pick."""

    def __init__(self, group, rank, patience_s):
        self.group, self.rank, self.board = group, rank, Board()
        self.passes, self.unlanded, self.knocks = [], [], None
        self.lockstep = Lockstep(self, self, self.board, self._knock, patience_s)

    def send(self, to, data, channel):
        self.group.wires[self.rank.replica, to.replica].put(data)

    def receive(self, source, channel):
        if (data := self.group.wires[source.replica, self.rank.replica].get()) is None:
            raise PeerLost
        return data

    def launch(self, chunks):
        if "refused" in chunks:
            raise ValueError
        self.passes.append(chunks)
        self.unlanded.append(number := len(self.passes))
        self.group.exchange.wait(STUCK_S)
        return lambda: self.unlanded.remove(number) or chunks

    def step(self, request_id, *, solo=False):
        """Returns its wait, and leaves it on the board."""
        self.board.work_on([Suspect(request_id)])
        with self.lockstep.turn(solo):
            return self.lockstep.launch([request_id])

    def _knock(self, answer):
        if self.knocks is None:
            answer()
        else:
            self.knocks.append(answer)


class Group:
    def __init__(self, size, stages=1, patience_s=STUCK_S):
        self.wires = {(a, b): SimpleQueue() for a in range(size) for b in range(size)}
        self.exchange = threading.Barrier(size, action=self._look)
        self.sights = []  # In each pass: whose tokens it had, who was on a board, and each replica's passes in flight.
        layout = Layout(pipeline=stages, replicas=size, whole_experts=True)
        self.replicas = [Replica(self, Rank(layout, number), patience_s) for number in range(size)]

    def _look(self):
        entrants = [chunk for replica in self.replicas for chunk in replica.passes[-1]]
        suspects = [suspect.id for replica in self.replicas for suspect in replica.board.suspects]
        self.sights.append((entrants, suspects, [len(replica.unlanded) for replica in self.replicas]))


@pytest.fixture
def make_group():
    groups = []
    yield lambda *sizes, **more: groups.append(Group(*sizes, **more)) or groups[-1]
    for wire in (wire for group in groups for wire in group.wires.values()):
        wire.put(None)


@pytest.fixture
def cores():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def eventually(is_true):
    assert any(is_true() or threading.Event().wait(0.002) for _ in range(500 * STUCK_S))


def test_idle_replicas_take_part_with_no_tokens_and_only_when_another_has_a_step(make_group):
    group = make_group(3)
    first, second, third = group.replicas
    assert [first.step("a")(), first.step("b")(), third.step("c")()] == [["a"], ["b"], ["c"]]
    assert [first.passes, second.passes, third.passes] == [[["a"], ["b"], []], [[], [], []], [[], [], ["c"]]]


def test_two_busy_replicas_share_their_passes(make_group, cores, monkeypatch):
    monkeypatch.setattr(lockstep, "_LINGER_S", (STUCK_S, STUCK_S))
    group = make_group(2)
    first, second = group.replicas
    first.step("alone")  # So it lingers, and the next two meet.
    waiting = cores.submit(second.step, "b")
    eventually(lambda: first.lockstep._bids[1])
    first.step("a")
    waiting.result(STUCK_S)
    list(cores.map(lambda replica: [replica.step("more")() for _ in range(20)], group.replicas, timeout=STUCK_S))
    assert [entrants for entrants, _, _ in group.sights] == [["alone"], ["a", "b"], *[["more", "more"]] * 20]


def test_no_pass_writes_over_the_states_that_a_head_is_reading(make_group, cores, monkeypatch):
    monkeypatch.setattr(lockstep, "_LINGER_S", (0, 0))
    first, second = make_group(2).replicas
    with first.lockstep.turn(solo=False):
        first.lockstep.launch(["a"])()
        waiting = cores.submit(second.step, "b")
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
    assert waiting.result(STUCK_S)() == ["b"]


def test_a_replica_whose_chunks_are_refused_still_takes_part(make_group):
    first, second = make_group(2).replicas
    with pytest.raises(ValueError):
        first.step("refused")
    assert first.step("next")() == ["next"]
    assert second.passes == [[], []]


@pytest.mark.parametrize("stages", [1, 3])
def test_every_step_runs_once_and_a_solo_step_has_every_device_to_itself(make_group, cores, stages):
    group = make_group(3, stages)

    def play(replica):
        rng, waits = random.Random(replica.rank.replica), {}
        for count in range(rng.randrange(40, 80)):
            solo = rng.random() < 0.2
            name = f"{'solo' if solo else 'plain'} {replica.rank.replica} {count}"
            waits[name] = replica.step(name, solo=solo)
        assert all(wait() == [name] for name, wait in waits.items())
        return list(waits)

    asked = [name for names in cores.map(play, group.replicas, timeout=STUCK_S) for name in names]
    assert Counter(name for entrants, _, _ in group.sights for name in entrants) == Counter(asked)
    for entrants, suspects, in_flight in group.sights:
        assert entrants, "a pass for nobody"
        assert set(entrants) <= set(suspects)
        if any("solo" in name for name in entrants):
            assert (len(entrants), in_flight) == (1, [1, 1, 1])
    assert max(count for _, _, in_flight in group.sights for count in in_flight) == stages + 1


def test_a_step_that_waits_for_a_solo_one_is_no_suspect_meanwhile(make_group, cores, monkeypatch):
    monkeypatch.setattr(lockstep, "_LINGER_S", (STUCK_S, STUCK_S))
    group = make_group(2)
    first, second = group.replicas
    first.step("earlier")
    waiting = cores.submit(second.step, "poison", solo=True)
    eventually(lambda: first.lockstep._bids[1])
    bystander = cores.submit(first.step, "bystander")
    waiting.result(STUCK_S)
    second.step("later")
    bystander.result(STUCK_S)
    assert group.sights[1][:2] == (["poison"], ["poison"])
    assert group.sights[2][:2] == (["bystander", "later"], ["bystander", "later"])


@pytest.mark.parametrize("in_flight", [False, True])
def test_passes_stop_for_a_core_that_is_stuck_and_those_who_wait_are_no_suspects(make_group, cores, in_flight):
    well, stuck = make_group(2, patience_s=-1).replicas
    stuck.knocks = []
    wait = well.step("a")
    assert in_flight or wait()
    waiting = cores.submit(well.step, "b")
    eventually(lambda: stuck.lockstep._bids[0] and not well.board.suspects)
    assert (stuck.passes, well.unlanded) == ([[]], [])
    stuck.knocks.pop()()
    assert waiting.result(STUCK_S)() == ["b"]
    assert well.board.suspects == (Suspect("b"),)


def test_solo_steps_and_the_others_all_get_turns():
    turns, passes = Turns(), defaultdict(int)
    for _ in range(12):
        passes[tuple(turns.entrants([Bid.SOLO, Bid.STEP, Bid.NOTHING, Bid.SOLO, Bid.STEP]))] += 1
    assert passes == {(0,): 3, (3,): 3, (1, 4): 6}
    assert [turns.entrants([Bid.NOTHING, Bid.SOLO]) for _ in range(2)] == [[1], [1]]
