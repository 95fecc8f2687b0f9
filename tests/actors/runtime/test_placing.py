"""What is decided about replicas on Ray, and what is refused, with no cluster."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from greenroom.actors.runtime.cluster import KEY_VARIABLE
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.placing import charters
from greenroom.actors.runtime.placing.room import Share, choose_nodes, share_for
from greenroom.actors.runtime.supervisor.node import as_replica
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.serve import choose_models
from greenroom.messages.config import DEFAULT_MODEL, Options
from greenroom.messages.control import Bill, Processes
from greenroom.messages.kv_events import KvEventsConfig
from greenroom.messages.placements import Charter, Placement
from greenroom.messages.wire import MESSAGE_VERSION, encode
from tests.servers import greenroom

KEY = "k" * 32
UPLOADS = """
import ray, sys
from greenroom.actors.runtime.placing.joining import connect
ray.init = lambda *_, **__: print(ray._private.worker._maybe_modify_runtime_env(None, False))
print(ray._private.worker._maybe_modify_runtime_env(None, False)["working_dir"])
connect(sys.argv[1])
"""


def charter(options, cpus=1, gpus=0, generated=None):
    return Charter(MESSAGE_VERSION, charters.for_replicas(options), "/", cpus, gpus, charters.digest_of(KEY), generated)


def test_replicas_spread_over_the_nodes_before_two_share_one():
    free = {"big": Share(8), "small": Share(2), "full": Share(1)}
    assert choose_nodes(Share(2), 3, free, []) == ["big", "small", "big"]
    assert choose_nodes(Share(2), 1, free, ["big"]) == ["small"]


def test_all_the_ranks_of_a_replica_need_one_node():
    need = share_for(Options(tensor_parallel_size=2, pipeline_parallel_size=2), [], 1, has_gpus=True)
    with pytest.raises(StartError, match="no room for 1 replica, only for 0: each needs 4 CPUs and 4 GPUs on one node"):
        choose_nodes(need, 1, {"a": Share(64, 3), "b": Share(64, 3)}, [])


@pytest.mark.parametrize(
    ("options", "sharers", "share"),
    [
        (Options(), 2, Share(8)),
        (Options(), 3, Share(4)),
        (Options(threads=3), 2, Share(3)),
        (Options(tensor_parallel_size=3), 2, Share(6)),
        (Options(data_parallel_size=2, enable_expert_parallel=True, threads=2), 1, Share(4)),
        (Options(device="cuda"), 2, Share(1, 1)),
    ],
)
def test_a_replica_reserves_what_its_ranks_will_use(options, sharers, share):
    assert share_for(options, [Share(8), Share(8)], sharers, has_gpus=False) == share


def test_a_replica_gets_its_role_and_its_threads_and_no_api_key():
    options = Options(data_parallel_size=3, prefill_replicas=1, tensor_parallel_size=2, api_key=("secret",))
    written = charter(options, cpus=8)
    assert b"secret" not in encode(written)
    for role in options.roles(3):
        own = charters.for_one_replica(written, role, 1 << 30)
        assert (own.role_of(), own.kv_transport, own.data_parallel_size) == (role, "tcp", 1)
        assert (own.threads, own.device, own.memory_budget_bytes) == (4, "cpu", 1 << 30)


def test_replicas_on_one_machine_share_no_port_for_events_and_no_journal():
    events = KvEventsConfig(enable_kv_cache_events=True, replay_endpoint="tcp://0.0.0.0:6000")
    own = as_replica(Options("m", kv_events_config=events, record="journals"), 2)
    assert [(one.port, one.binds) for one in own.kv_events_config.endpoints(0)] == [(5559, True), (6002, True)]
    assert Path(own.record).name == "replica-2"


def test_a_gateway_may_differ_from_the_replicas_only_in_what_is_its_own():
    running = Options("m", data_parallel_size=2, max_model_len=99)
    written = charter(running)
    for count in (1, 2, 3):
        charters.require_agreement(written, replace(running, port=1, api_key=("k",), data_parallel_size=count), 3)
    with pytest.raises(StartError, match="with --max-model-len 99, no --lora-folder, --data-parallel-size 3: give"):
        charters.require_agreement(written, Options("m", data_parallel_size=4, lora_folder="."), 3)


def test_a_gateway_needs_the_key_of_the_replicas():
    assert charters.key_for(charter(Options()), KEY) == charters.key_for(charter(Options(), generated=KEY), None) == KEY
    with pytest.raises(StartError, match="the replicas have an operator's key"):
        charters.key_for(charter(Options()), None)
    with pytest.raises(StartError, match="is not the replicas', which was generated: give none"):
        charters.key_for(charter(Options(), generated=KEY), "x" * 32)


def test_the_key_comes_from_the_file_before_the_environment_and_must_be_long(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "short")
    (file := tmp_path / "key").write_text(KEY + "\n")
    assert charters.operators_key(Options(cluster_key_file=str(file))) == KEY
    with pytest.raises(StartError, match="needs 32 characters"):
        charters.operators_key(Options())
    with pytest.raises(StartError, match=r"can't read --cluster-key-file .*: Is a directory"):
        charters.operators_key(Options(cluster_key_file=str(tmp_path)))


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "x" * 300])
def test_the_longest_list_of_replicas_fits_in_a_packet(name):
    host = "100.100.100.100"
    one = Placement(name, 1000, "prefill", "draining", host, 1 << 21, f"tcp://{host}:65535", 9)
    replicas = [one] * (charters.most_replicas([Options(name)]) + 1)
    replicas[:32] = [replace(one, problem="x" * 400)] * 32
    packet = encode(Processes("", (), Bill(), tuple(replicas)))
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        assert ours.send(packet) == len(packet)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"ray_address": "local"}, "takes auto, or the HOST:PORT"),
        ({"ray_address": "ray://head:10001"}, "takes auto, or the HOST:PORT"),
        ({"ray_address": "head:70000"}, "takes auto, or the HOST:PORT"),
        ({"ray_address": "head:1", "lazy_load": True}, "stays loaded"),
        ({"ray_address": "head:1", "allow_chaos": True}, "--allow-chaos can't kill replicas on Ray"),
        ({"replica_port": 9000}, "--replica-port needs --ray-address"),
        ({"data_parallel_size": 65}, "one machine runs at most 64"),
        ({"ray_address": "head:1", "data_parallel_size": 1024, "served_model_name": "x" * 99}, "can keep track of"),
    ],
)
def test_flags_that_cannot_work_are_refused(given, cause):
    with pytest.raises(CommandError, match=cause):
        choose_models([], None, given)


def test_ray_takes_more_replicas_than_one_machine():
    assert choose_models([], None, {"ray_address": "[::1]:1", "data_parallel_size": 1024})[0].data_parallel_size == 1024


def test_two_models_cannot_have_the_same_ports_for_their_replicas(tmp_path):
    def choose(port):
        models = [f'[[models]]\nmodel = "{name}"\nreplica_port = {at}\n' for name, at in (("b", port), ("a", 9000))]
        (config := tmp_path / "models.toml").write_text("version = 1\n" + "".join(models))
        return choose_models([], config, {"ray_address": "auto", "data_parallel_size": 2})

    assert len(choose(9003)) == 2
    with pytest.raises(
        CommandError, match="a needs the ports from 9000 to 9002, one of them for a roll, and b has 9002"
    ):
        choose(9002)


@pytest.mark.parametrize(
    ("scheme", "line"),
    [
        ("", "can't reach Ray's head at {}: connection refused"),
        ("ray://", "--ray-address auto found '{}', as in RAY_ADDRESS, which isn't a head's HOST:PORT"),
    ],
)
def test_the_address_that_auto_finds_is_checked_like_one_that_is_given(scheme, line):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{closed.getsockname()[1]}"
        ended = greenroom("serve", "--ray-address", "auto", "--port", 0, env=os.environ | {"RAY_ADDRESS": address})
    assert ended.stderr == f"error: {line.format(address)}\n"


def test_under_uv_run_no_folder_is_uploaded(tmp_path):
    """Ray knows `uv run` by an ancestor's command line. Here that is a shell, and `run` is its script."""
    (tmp_path / "run").write_text('"$@"; exit')
    with socket.create_server(("127.0.0.1", 0)) as head:
        command = ["uv", "run", sys.executable, "-P", "-c", UPLOADS, f"127.0.0.1:{head.getsockname()[1]}"]
        ended = subprocess.run(command, executable="sh", cwd=tmp_path, capture_output=True, text=True)
    assert ended.stdout.split() == [str(tmp_path), "None"], ended.stderr


def test_without_ray_the_server_imports_and_says_what_to_install():
    code = "import sys; sys.modules['ray'] = None; from greenroom.gateway.cli.app import main; main()"
    command = [sys.executable, "-P", "-c", code, "serve", "--ray-address", "127.0.0.1:1"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stderr == "error: --ray-address needs Ray: in Greenroom's clone, pip install '.[ray]'\n"
