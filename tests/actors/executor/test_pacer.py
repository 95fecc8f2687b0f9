"""The pacer on a made-up machine, whose steps take a known time."""

import random

import pytest

from greenroom.actors.executor.drafters.drafter import Draft
from greenroom.actors.executor.pacer import Load, Pacer
from greenroom.messages.backstage import Lap

STEP_US = 10_000


class Machine:
    """A drafted token costs `price` steps for each stream, and a pass of a serial drafter `a_pass`."""

    def __init__(self, streams=1, price=0.05, a_pass=0.0):
        self.pacer, self.rng = Pacer(), random.Random(0)
        self._load, self._price, self._a_pass = Load(streams, serial=a_pass > 0), price, a_pass

    def gain(self, acceptance, steps=1600):
        """Tokens in the time that a step with no draft takes."""
        streams, tokens, laps = self._load.streams, 0, []
        for step in range(1, steps + 1):
            depths = self.pacer.allot(dict.fromkeys(map(str, range(streams)), 8), self._load)
            drafts = {id_: Draft([0] * depth) for id_, depth in depths.items()}
            lengths = self.pacer.trim(drafts, self._load)
            for id_, depth in depths.items():
                judged = min(lengths.get(id_, 0) + 1, depth)
                right = next((count for count in range(judged) if self.rng.random() >= acceptance), judged)
                self.pacer.observe(id_, judged, right)
                tokens += min(right, lengths.get(id_, 0))
            drafted, passes = sum(lengths.values()), max(depths.values(), default=0)
            rest_us = STEP_US * (1 + self._price * drafted / streams) * self.rng.uniform(0.95, 1.05)
            drafting_us = int(STEP_US * self._a_pass * passes)
            laps.append(Lap(streams, drafted, passes=passes, drafting_us=drafting_us, rest_us=int(rest_us)))
            if step % 16 == 0:
                self.pacer.time(laps[-16:], overlaps=False)
        return (steps + tokens / streams) * STEP_US / sum(lap.rest_us + lap.drafting_us for lap in laps)

    def best_gain(self, acceptance):
        """Of any one length."""
        each = self._price + self._a_pass
        return max(sum(acceptance**count for count in range(length + 1)) / (1 + each * length) for length in range(9))


@pytest.mark.parametrize("acceptance", [0.5, 0.7, 0.95])
@pytest.mark.parametrize("machine", [{}, {"a_pass": 0.1}, {"price": 0.3}], ids=str)
def test_it_comes_near_the_best_length(machine, acceptance):
    machine = Machine(**machine)
    assert machine.gain(acceptance) > 0.9 * machine.best_gain(acceptance)


@pytest.mark.parametrize(
    ("machine", "acceptance"),
    [({}, 0), ({"a_pass": 0.1}, 0), ({"a_pass": 0.8}, 0.5), ({"streams": 32, "price": 0.9}, 0.6)],
    ids=str,
)
def test_drafts_that_do_not_pay_all_but_stop(machine, acceptance):
    assert Machine(**machine).gain(acceptance) > 0.97


def test_a_crowd_drafts_only_what_is_likely():
    assert Machine(streams=8, price=0.2).gain(0.95) > 2
    assert 0.99 < Machine(streams=8, price=0.2).gain(0.3) < 1.01


@pytest.mark.parametrize("a_pass", [0, 0.1])
def test_they_start_again_once_they_would(a_pass):
    machine = Machine(a_pass=a_pass)
    machine.gain(0)
    assert machine.gain(0.9) > 0.7 * machine.best_gain(0.9)
