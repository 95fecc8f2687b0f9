"""A real Ray cluster of a head and three nodes, in one story: two gateways share replicas, and a node is killed."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests import clusters
from tests.calls import call, metric
from tests.chaos.workload import BODIES, FLAGS, Load, answers
from tests.clusters import placed, serving
from tests.commands import command
from tests.servers import PATIENCE_S, start, wait_until

KEY = "a-key-that-is-in-no-log-and-no-command-line"
FEW = {name: BODIES[name] for name in ("greedy", "held-back text", "several choices", "grammar", "adapter")}
# As Ray does for a gateway that is cut off while it asks for one.
LEAVE_A_LOCK = """
import ray, sys
ray.init(sys.argv[1], namespace="greenroom")
ray.util.placement_group([{"memory": 1}], name=sys.argv[2], lifetime="detached")
"""
TAKE_A_CPU = """
import ray, sys
ray.init(sys.argv[1], namespace="other work")
work = ray.remote(type("Work", (), {})).options(lifetime="detached", num_cpus=1).remote()
ray.get(work.__ray_ready__.remote())
"""
LIST_WHAT_IS_LEFT = """
import ray, sys
ray.init(sys.argv[1], namespace="greenroom")
print([one["name"] for one in ray.util.placement_group_table().values() if one["state"] != "REMOVED"])
print(ray.util.list_named_actors(), ray.experimental.internal_kv._internal_kv_list("", namespace="greenroom"))
"""


@pytest.fixture(scope="module")
def ray():
    with clusters.cluster(GREENROOM_CLUSTER_KEY=f"{KEY}, in the environment") as cluster:
        cluster.add(cpus=0)
        for machine in [cluster.add(cpus=1) for _ in range(3)]:
            machine.wait()
        yield cluster


@pytest.fixture(scope="module")
def gateway(ray, tiny_model, tiny_adapters):
    def start_gateway(*flags, model=tiny_model):
        common = "--ray-address", ray.address, "--kv-cache-memory-bytes", "32M", "--routing-policy", "round_robin"
        return start(model, *FLAGS, *tiny_adapters, *common, *flags, env=ray.env | {"RAY_ADDRESS": ray.address})

    return start_gateway


@pytest.fixture(scope="module")
def pair(ray, gateway):
    """They start at the same time, so either may be the one that places the replicas."""
    (key_file := ray.folder / "key").write_text(f"{KEY}, in a file\n")
    flags = "--data-parallel-size", 2, "--cluster-key-file", key_file
    with ExitStack() as stack:
        servers = [stack.enter_context(gateway(*flags, "--ray-address", at)) for at in (ray.address, "auto")]
        for server in servers:
            server.wait_until_ready()
        yield servers


def refusal(starting):
    with starting as server:
        assert server.process.wait(PATIENCE_S) == 1
        return server.log.splitlines()[-1]


def cli(server, *arguments):
    return command(*arguments, "--port", server.port)


def drive(ray, code, *arguments):
    words = [sys.executable, "-c", code, ray.address, *arguments]
    return subprocess.check_output(words, env=os.environ | ray.env, cwd=ray.folder, text=True, timeout=PATIENCE_S)


def supervisors(ray):
    return [line for machine in ray.machines for line in machine.command_lines() if "-m greenroom" in line]


@contextmanager
def streaming(servers, calm):
    """Every answer must be as in `calm`, on its first connection."""
    loads = [Load(server.url, calm, FEW) for server in servers]
    try:
        for load in loads:
            load.wait_for_events()
        yield loads
    finally:
        for load in loads:
            load.stopping = True
    for load in loads:
        load.finish()
        assert not load.resumes


def test_a_model_that_fails_to_load_is_one_line_and_no_lock_outlives_its_maker(ray, gateway, tmp_path):
    model = tmp_path / "nothing"
    drive(ray, LEAVE_A_LOCK, f"greenroom lock charter {model}")
    assert refusal(gateway(model=model)).startswith("error: on 127.0.0.1: there is no folder")


@pytest.mark.thorough
def test_a_gateway_that_is_stopped_as_it_waits_for_room_leaves_nothing(tiny_model):
    with clusters.cluster() as ray:
        ray.add(cpus=1)
        drive(ray, TAKE_A_CPU)
        with start(tiny_model, "--ray-address", ray.address, env=ray.env) as server:
            wait_until(lambda: "host of" in drive(ray, LIST_WHAT_IS_LEFT))
            assert server.stop() == 0
        assert drive(ray, LIST_WHAT_IS_LEFT).split() == ["[]"] * 3


def test_two_gateways_share_replicas_on_two_nodes_and_give_the_tokens_of_one_cast(ray, pair, calm):
    replicas = serving(pair[0], 2)
    assert serving(pair[1], 2) == replicas
    assert sorted(sum(map(machine.holds, replicas)) for machine in ray.machines) == [0, 0, 1, 1]
    assert answers(pair[0]) == calm
    assert answers(pair[1], FEW) == {name: calm[name] for name in FEW}
    assert all(metric(pair[0], "greenroom_computed_tokens_total", engine=engine) > 100 for engine in "01")
    assert all(one.address in cli(pair[0], "ps").stdout for one in replicas)
    assert [row["state"] for row in json.loads(cli(pair[0], "ps", "--json").stdout)[-2:]] == ["serving"] * 2


def test_a_gateway_with_other_options_is_refused(pair, gateway):
    assert "already, with no --max-model-len: give the same" in refusal(gateway("--max-model-len", 100))


def test_what_a_front_cannot_do_is_refused_by_name(pair):
    assert "inspect can't reach a cast on Ray" in cli(pair[0], "inspect", "scheduler").stderr
    assert "tap can't reach a cast on Ray" in cli(pair[0], "tap").stderr
    assert "swap can't reach the executor on Ray" in cli(pair[0], "swap", "executor").stderr
    assert "chaos can't signal replicas on Ray" in cli(pair[0], "chaos").stderr
    assert "has no model other" in cli(pair[0], "scale", 1, "--model", "other").stderr
    refused = cli(pair[0], "scale", 4).stderr
    assert "no room for 2 more replicas, only for 1: each needs 1 CPU on one node; the replicas are now 0, 1" in refused


def test_no_stream_is_lost_with_a_node_and_its_replica_is_placed_again(ray, pair, calm):
    kept, lost = serving(pair[0], 2)
    [victim] = [machine for machine in ray.machines if machine.holds(lost)]
    with streaming(pair, calm) as loads:
        victim.kill()
        ray.machines.remove(victim)
        for load in loads:
            load.wait_for_answers()
    assert all("moving requests" in server.log for server in pair)
    for server in pair:
        wait_until(lambda server=server: placed(server)[1].pid != lost.pid)
        still, new = serving(server, 2)
        assert (still, new.replica) == (kept, lost.replica)
    assert sorted(sum(map(machine.holds, (still, new))) for machine in ray.machines) == [0, 1, 1]


@pytest.mark.thorough
def test_a_replica_that_waits_for_a_node_bars_a_roll_and_starts_when_one_comes(ray, pair):
    kept, lost = serving(pair[0], 2)
    [victim] = [machine for machine in ray.machines if machine.holds(lost)]
    victim.kill()
    ray.machines.remove(victim)
    wait_until(lambda: placed(pair[0])[1].state == "unplaced")
    assert "replica 1 is waiting for a node: add one, or scale down first" in cli(pair[0], "roll").stderr
    ray.add(cpus=1).wait()
    wait_until(lambda: placed(pair[0])[1].pid != lost.pid)
    assert serving(pair[0], 2)[0] == kept


def test_the_key_is_in_no_log_and_no_command_line(ray, pair):
    texts = [server.log for server in pair] + supervisors(ray)
    for process in (child for server in pair for child in psutil.Process(server.pid).children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            texts += process.cmdline()
    logs = [path for path in ray.folder.glob("ray/session_latest/logs/*") if path.is_file()]
    assert len(logs) > 5
    assert not [text for text in texts + [log.read_text(errors="replace") for log in logs] if KEY in text]


def test_the_replicas_outlast_one_gateway_and_are_scaled_and_rolled_through_the_other(pair, calm):
    first, second = pair
    replicas = serving(second, 2)
    assert first.stop(signal.SIGTERM) == 0
    assert serving(second, 2) == replicas
    with streaming([second], calm):
        assert cli(second, "scale", 1).stdout == "The replicas are now 0.\n"
    with streaming([second], calm):
        assert cli(second, "roll").stdout == "The replicas are now 1.\n"
    assert not [one for one in replicas if psutil.pid_exists(one.pid)]
    assert json.loads(call(second, "/health").text)["status"] == "ok"


def test_a_gateway_outlives_its_agent_and_the_replicas_end_with_the_last_gateway(ray, pair):
    last = pair[1]
    replicas = serving(last, 1)
    [agent] = [child for child in psutil.Process(last.pid).children() if child.name() == "ray_agent"]
    os.kill(agent.pid, signal.SIGKILL)
    wait_until(lambda: "in touch with Ray again" in last.log)
    assert serving(last, 1) == replicas
    assert supervisors(ray)
    assert last.stop() == 0
    wait_until(lambda: not supervisors(ray), lambda: f"the end of {supervisors(ray)}")
    assert drive(ray, LIST_WHAT_IS_LEFT).split() == ["[]"] * 3
