from collections import Counter

import pytest

from greenroom.actors.scheduler import Scheduler
from tests.simulation.storm import run_seed

SEEDS = 600


def shortfalls(storms, least):
    events = sum(storms, Counter())
    return {name: events[name] for name, count in least.items() if events[name] < count}


def test_every_request_gets_its_right_answer_once_and_gives_back_its_pages():
    storms = list(map(run_seed, range(SEEDS)))
    # A storm that has stopped reaching one of these proves less than it seems to.
    least = {
        "finished": 1500,
        "crashes": 500,
        "lost messages": 1000,
        "lost steps": 100,
        "swaps": 200,
        "cancelled": 50,
        "resumed": 50,
        "poison crashes": 50,
        "preemptions": 10,
        "crash loops": 5,
        "prepared": 500,
        "slow": 100,
        "adapters placed": 300,
        "tokens fed on the device": 1000,
        "drafted tokens accepted": 1000,
        "drafts turned down": 500,
        "pieces encoded": 300,
        "overdrafts": 100,
        "pages restored": 300,
        "pages read from the disk": 200,
        "faults of a tier": 50,
        "crashes in mid-copy": 30,
        "waits for a disk given up": 20,
    }
    least_in_pipelines = {name: count // 10 for name, count in least.items() if name != "tokens fed on the device"}
    least_in_pipelines |= {"steps launched behind another": 2000, "crashes of one stage": 10}
    assert not shortfalls(storms, least)
    assert not shortfalls([events for events in storms if events["landed"]], least_in_pipelines)


def test_a_seed_always_tells_the_same_story():
    assert [run_seed(seed) for seed in range(20)] == [run_seed(seed) for seed in range(20)]


def test_a_failure_names_its_seed(monkeypatch):
    monkeypatch.setattr(Scheduler, "settle", lambda self: None)
    with pytest.raises(AssertionError, match="scripts/simulate --seed 7"):
        run_seed(7)
