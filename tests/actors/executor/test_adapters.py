import pytest

from greenroom.actors.executor import Executor
from greenroom.actors.runtime.board import Board
from greenroom.messages.adapters import Place, Placed
from greenroom.messages.backstage import Prepared
from greenroom.messages.cast import Actor, Member, Roster, Suspect
from greenroom.messages.steps import Run, Step
from tests.toys import UNREADABLE, ToyGuide, ToyModel, fetch_toy_adapter, toy_plan

PLAN = toy_plan(adapter_slots=1)


@pytest.fixture
def model():
    return ToyModel(PLAN)


@pytest.fixture
def tell(model):
    executor = Executor(PLAN, Board(), model, ToyGuide, fetch_toy_adapter)
    return lambda *messages: [send.message for send in executor.handle(*messages)]


def test_an_adapter_is_placed_once_it_is_read_and_is_not_read_twice(tell, model):
    assert (tell(Place("r", 0, "7")), model.adapters.get(0)) == ([], None)
    assert (tell(Prepared("r", 1)), model.adapters.get(0)) == ([Placed(0)], 7)
    assert tell(Place("r", 0, "7")) == [Placed(0)]


def test_a_load_is_a_suspect_between_steps_and_not_in_them(model):
    executor = Executor(PLAN, Board(), model, ToyGuide, fetch_toy_adapter)
    executor.backstage.suspects = lambda: [Suspect("loading")]
    executor.handle(Place("loading", 0, "7"))
    assert executor.board.suspects == (Suspect("loading"),)
    assert executor.suspects(Step(1, (Run("solo", 3, 1),))) == [Suspect("solo", 3, 3)]


def test_a_failure_is_reported(tell):
    (placed,) = tell(Place("r", 0, UNREADABLE), Prepared("r", 1))
    assert placed.error == "The adapter could not be loaded: ValueError."


def test_a_load_for_an_old_scheduler_does_not_land_on_a_new_ones(tell, model):
    tell(Place("r", 0, "7"), Roster(1, (Member(Actor.SCHEDULER, 2, ""),)), Place("s", 0, "8"))
    assert (tell(Prepared("s", 2), Prepared("r", 1)), model.adapters[0]) == ([Placed(0)], 8)
