"""One executor with three stages, whose passes land only when it waits for them."""

import pytest

from greenroom.actors.executor import Executor
from greenroom.actors.runtime.board import Board
from greenroom.kernels.step import Pick
from greenroom.messages.backstage import Landed
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Join, Run, Step, Terms
from greenroom.messages.tiers import Copied, Copy
from tests import toys


class Stages:
    adapters = None

    def __init__(self):
        self.unlanded, self.sights = [], []  # At each launch: the passes ahead of it, and who was on the board.
        self.executor = Executor(toys.toy_plan(stages=3), Board(), self, toys.ToyGuide, toys.fetch_toy_adapter)
        self.tell(*(Join(name, (1, 2), 0, ((page,),), Terms(Sampling(), 2)) for page, name in enumerate("abc")))

    @property
    def suspects(self):
        return "".join(suspect.id for suspect in self.executor.board.suspects)

    def launch(self, chunks):
        self.sights.append((len(self.unlanded), self.suspects))
        self.unlanded.append(chunks)
        return lambda: self.unlanded.remove(chunks) or [Pick(5, None)] * len(chunks)

    def tell(self, *messages):
        """Returns the answers, with a step's number for its own."""
        return [getattr(send.message, "step", send.message) for send in self.executor.handle(*messages)]

    def land(self, index):
        return self.tell(Landed(self.executor.state.flights[index].ticket))


@pytest.fixture
def stages():
    return Stages()


def step(number, name, **more):
    return Step(number, (Run(name, 0, 2),), **more)


def test_a_steps_requests_are_suspects_until_it_lands(stages):
    assert (stages.tell(step(1, "a"), step(2, "b")), stages.suspects) == ([], "ab")
    assert (stages.land(0), stages.suspects) == ([1], "b")
    assert (stages.land(0), stages.suspects) == ([2], "")


def test_a_suspects_step_has_the_stages_to_itself(stages):
    assert stages.tell(step(1, "a"), step(2, "b", solo=True), step(3, "c")) == [1, 2]
    assert stages.sights == [(0, "a"), (0, "b"), (0, "c")]


def test_a_fence_waits_for_the_steps_before_it_and_holds_up_none(stages):
    assert stages.tell(step(1, "a"), step(2, "b"), Copy(7), step(3, "c")) == []
    assert stages.sights[-1] == (2, "abc")
    assert stages.land(0) == [1]
    assert stages.land(0) == [Copied(7), 2]
