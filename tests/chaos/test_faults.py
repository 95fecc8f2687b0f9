"""Actors that hang, crash on one request, or crash on all."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.gateway.cli.streams import StreamError
from tests.chaos.faulty import POISON, Faults, hang, raise_an_error, run_out_of_memory, segfault
from tests.chaos.workload import ENDLESS, FLAGS, answers, under_load
from tests.servers import FIVE, ONE_THREAD, serve, wait_until


@pytest.fixture(scope="module")
def _faulty(tiny_model, tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with serve(
        tiny_model, *FLAGS, *ONE_THREAD, *tiny_adapters, "--hang-timeout", 1.5, env={"FAULTS": str(folder)}
    ) as server:
        with ThreadPoolExecutor() as threads:
            list(threads.map(server.swap, FIVE, [f"tests.chaos.faulty:{actor}" for actor in FIVE]))
        yield server, Faults(folder)


@pytest.fixture
def server(_faulty):
    return _faulty[0]


@pytest.fixture
def faults(_faulty):
    server, faults = _faulty
    yield faults
    faults.clear()
    wait_until(lambda: server.health() == 200, "health")
    server.wait_until_idle()


@pytest.mark.thorough(but=["executor", "*+*"])
@pytest.mark.parametrize("actors", [*([actor] for actor in FIVE), FIVE], ids="+".join)
def test_requests_outlive_actors_that_spin_for_ever(server, faults, calm, actors):
    restarts = server.restarts()
    with under_load(server, calm) as load:
        for actor in actors:
            faults.set(actor, "once", hang)
        wait_until(lambda: all(server.restarts()[actor] > restarts[actor] for actor in actors), "replacements")
        load.wait_for_answers()


@pytest.mark.thorough(but=["*-segfault", "scheduler-*"])
@pytest.mark.parametrize(
    ("actor", "harm"),
    [*((actor, segfault) for actor in FIVE), ("scheduler", raise_an_error), ("executor", run_out_of_memory)],
)
def test_a_poison_request_fails_alone(server, faults, calm, actor, harm):
    faults.set(actor, "on_poison", harm)
    with under_load(server, calm):
        failure = answers(server, {"poison": POISON})["poison"]
    assert isinstance(failure, StreamError)
    assert f"This request keeps crashing the {actor}." in str(failure)
    assert server.health() == 200
    assert POISON["stop"] not in server.log


def test_a_request_that_hangs_an_actor_fails_alone(server, faults, calm):
    faults.set("tokenizer", "on_poison", hang)
    with under_load(server, calm):
        assert "keeps crashing the tokenizer" in str(answers(server, {"poison": POISON})["poison"])


@pytest.mark.thorough(but=["executor"])
@pytest.mark.parametrize("actor", ["tokenizer", "scheduler", "executor"])
def test_many_poison_requests_at_once_are_no_crash_loop(server, faults, calm, actor):
    faults.set(actor, "on_poison", segfault)
    with under_load(server, calm):
        failures = answers(server, {"choices": POISON | {"n": 8}} | dict.fromkeys(range(3), POISON))
    assert all(f"This request keeps crashing the {actor}." in str(failure) for failure in failures.values())


@pytest.mark.thorough(but=["executor-*"])
@pytest.mark.parametrize(("actor", "when"), [("executor", "always"), ("scheduler", "at_start")])
def test_a_crash_loop_fails_health_and_open_streams_until_it_is_over(server, faults, calm, actor, when):
    with server.client().completions.create(model=server.model, **ENDLESS) as stream:
        next(stream)
        faults.set(actor, when, segfault)
        if when == "at_start":
            server.kill(actor)
        with pytest.raises(Exception, match=f"The {actor} keeps crashing"):
            for _ in stream:
                pass
    assert (server.health(), server.probes()) == (503, (200, 503))
    assert all("HTTP 503" in str(answer) or "keeps crashing" in str(answer) for answer in answers(server).values())
    faults.clear()
    wait_until(lambda: server.health() == 200, "health")
    assert answers(server) == calm
