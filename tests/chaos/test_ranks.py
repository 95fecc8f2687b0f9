"""A real server of two stages with two slices each. `calm` has the answers of one device."""

from signal import SIGKILL, SIGSEGV, SIGSTOP

import psutil
import pytest

from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.streams import StreamError
from tests.calls import metric
from tests.chaos.faulty import POISON, Faults, hang, segfault
from tests.chaos.workload import BODIES, FLAGS, answers, calm_answers, under_load
from tests.servers import greenroom, serve, wait_until

RANKS = range(4)
LAYOUT = ("--tensor-parallel-size", 2, "--pipeline-parallel-size", 2)
FEW = {name: BODIES[name] for name in ("another adapter", "one adapter too many", "prompt logprobs")}
PROMPT = {"prompt": list(range(10, 110)), "max_tokens": 1, "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    return tmp_path_factory.mktemp("journal")


@pytest.fixture(scope="module")
def server(tiny_model, tiny_adapters, faults, journal):
    flags = [*FLAGS, *LAYOUT, *tiny_adapters, "--hang-timeout", 3, "--record", journal]
    flags += ["--max-model-len", 448, "--kv-cache-memory-bytes", "300K", "--kv-offloading-size", 0.01]
    with serve(tiny_model, *flags, env={"FAULTS": str(faults.folder)}) as server:
        yield server


@pytest.fixture(scope="module")
def faulty(server):
    before = pids(server)
    server.swap("executor", "tests.chaos.faulty:executor")
    assert set(before).isdisjoint(pids(server))


def pids(server, name="executor"):
    return [wait_until(lambda rank=rank: server.rank(rank).rows().get(name), name).pid for rank in RANKS]


def generation(server):
    return server.snapshot("scheduler")["roster"].get("generation", 0)


def test_every_answer_is_that_of_one_device_and_replays_on_one(server, calm, journal):
    assert answers(server) == calm
    replayed = greenroom("replay", journal, "executor")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_every_ranks_slice_of_a_page_returns_from_the_host(server):
    cold = calm_answers(server, {"": PROMPT})[""]
    for salt in "abc":  # These push it off the devices.
        calm_answers(server, {"": {"prompt": list(range(10, 440)), "max_tokens": 1, "cache_salt": salt}})
    before = metric(server, "greenroom_kv_tier_read_bytes_total", tier="host")
    warm = calm_answers(server, {"": PROMPT})[""]
    assert (warm, warm.cached_tokens) == (cold, 96)
    assert metric(server, "greenroom_kv_tier_read_bytes_total", tier="host") > before


@pytest.mark.parametrize(("rank", "number"), [(0, SIGKILL), (1, SIGSEGV), (2, SIGKILL), (3, SIGSTOP)])
def test_the_standbys_take_over_from_all_when_one_goes_and_only_its_crash_costs_the_cache(server, calm, rank, number):
    standbys, players = pids(server, "executor_standby"), pids(server)
    restarts, before, logged = server.restarts(), generation(server), len(server.log)
    with under_load(server, calm, FEW) as load:
        server.rank(rank).kill("executor", number)
        load.wait_for_events()
    assert pids(server) == standbys
    assert not any(map(psutil.pid_exists, players))
    assert server.restarts() == restarts | {"executor": restarts["executor"] + 1}
    assert generation(server) == before + (number == SIGSEGV)
    assert f" in rank {rank}" in server.log[logged:]
    assert "crashed" not in server.log[logged:]


def test_standbys_that_lose_one_are_all_replaced_and_nothing_else_is(server):
    standbys, players = pids(server, "executor_standby"), pids(server)
    server.rank(2).kill("executor_standby")
    wait_until(lambda: set(standbys).isdisjoint(pids(server, "executor_standby")), "new standbys")
    assert pids(server) == players


@pytest.mark.usefixtures("faulty")
def test_requests_outlive_a_rank_that_spins_for_ever(server, calm, faults):
    restarts = server.restarts()["executor"]
    with under_load(server, calm, FEW) as load:
        faults.set("executor", "rank3.once", hang)
        wait_until(lambda: server.restarts()["executor"] > restarts, "a replacement")
        load.wait_for_events()
    assert "a hang" in server.log


@pytest.mark.usefixtures("faulty")
def test_a_request_that_crashes_the_last_stage_fails_alone(server, calm, faults):
    faults.set("executor", "rank2.on_poison", segfault)
    with under_load(server, calm, FEW):
        failure = answers(server, {"poison": POISON})["poison"]
    faults.clear()
    assert isinstance(failure, StreamError)
    assert "This request keeps crashing the executor." in str(failure)


@pytest.mark.usefixtures("faulty")
def test_a_swap_that_one_rank_cannot_run_is_undone_for_all(server, calm, faults):
    faults.set("executor", "at_start", segfault)  # Only rank 0 builds a core.
    players = pids(server)
    with pytest.raises(CommandError, match=r"of rank 0 .*Segmentation fault.* goes on with the code that it had"):
        server.swap("executor")
    faults.clear()
    assert pids(server) == players
    assert answers(server, FEW) == {name: calm[name] for name in FEW}
