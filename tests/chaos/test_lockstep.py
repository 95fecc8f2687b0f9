"""A real server of two replicas that share their experts, beside one device's answers."""

from signal import SIGKILL, SIGSEGV

import psutil
import pytest

from tests.calls import metric
from tests.chaos.faulty import POISON, Faults, hang, segfault
from tests.chaos.workload import BODIES, FLAGS, answers, calm_answers, under_load
from tests.loras import write_adapter
from tests.models.families.saved import Saved
from tests.models.families.tiny import qwen3_moe
from tests.servers import ONE_THREAD, serve, wait_until
from tests.thorough import THOROUGH

SOME = {name: BODIES[name] for name in ("greedy", "prompt logprobs", "grammar", "drafts", "another adapter")}
FEW = {name: SOME[name] for name in ("greedy", "prompt logprobs", "another adapter")}
CASTS = ["--tensor-parallel-size=1", *["--tensor-parallel-size=2", "--pipeline-parallel-size=2"] * THOROUGH]


@pytest.fixture(scope="module")
def model_and_flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    model = Saved(qwen3_moe.CASES[0], folder).folder
    adapter = write_adapter(folder / "green", model, targets=("q_proj", "v_proj"))
    sizes = "--max-model-len", 448, "--kv-cache-memory-bytes", "8M"
    return model, *FLAGS, *ONE_THREAD, *sizes, "--lora-modules", f"green={adapter}"


@pytest.fixture(scope="module")
def calm(model_and_flags):
    with serve(*model_and_flags) as server:
        return calm_answers(server, SOME)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module", params=CASTS)
def server(request, model_and_flags, faults):
    flags = "--data-parallel-size", 2, "--enable-expert-parallel", request.param
    flags += "--routing-policy", "round_robin", "--hang-timeout", 3
    with serve(*model_and_flags, *flags, env={"FAULTS": str(faults.folder)}) as server:
        yield server


@pytest.fixture(scope="module")
def faulty(server):
    server.swap("executor", "tests.chaos.faulty:executor")


def executors(server):
    return [server.replica(number).pids()["executor"] for number in range(2)]


def restarts(server):
    return [server.replica(number).restarts()["executor"] for number in range(2)]


def test_busy_replicas_and_one_beside_an_idle_one_give_the_tokens_of_one_device(server, calm):
    assert answers(server, SOME) == calm
    assert all(metric(server, "greenroom_computed_tokens_total", engine=engine) > 20 for engine in "01")
    for name in list(SOME)[:2]:
        assert answers(server, {name: SOME[name]}) == {name: calm[name]}


@pytest.mark.parametrize(("replica", "number"), [(1, SIGKILL), *[(0, SIGSEGV)] * THOROUGH])
def test_requests_outlive_an_executor_which_takes_the_other_with_it(server, calm, replica, number):
    players, before = executors(server), restarts(server)
    with under_load(server.replica(0), calm, FEW) as load:
        server.replica(replica).kill("executor", number)
        load.wait_for_events()
    assert not any(map(psutil.pid_exists, players))
    assert restarts(server) == [count + 1 for count in before]


def test_a_replica_whose_scheduler_cannot_start_holds_up_no_other(server, calm, faults):
    players = executors(server)
    server.replica(1).swap("scheduler", "tests.chaos.faulty:scheduler")
    faults.set("scheduler", "at_start", segfault)
    server.replica(1).kill("scheduler")
    assert answers(server, FEW) == {name: calm[name] for name in FEW}
    faults.clear()
    wait_until(lambda: '"ok"' in server.request("/health")[1], "both replicas")
    assert executors(server) == players


@pytest.mark.usefixtures("faulty")
@pytest.mark.parametrize("harm", [segfault, *[hang] * THOROUGH])
def test_a_poison_request_fails_alone_though_the_other_replica_is_busy(server, calm, faults, harm):
    faults.set("executor", "on_poison", harm)
    with under_load(server.replica(0), calm, FEW):
        failure = answers(server, {"poison": POISON})["poison"]
    faults.clear()
    assert "This request keeps crashing the executor." in str(failure)
