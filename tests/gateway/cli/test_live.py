"""`greenroom ps`, `inspect`, `tap` and `chaos`."""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager
from signal import SIGINT

import psutil
import pytest

from greenroom.messages.cast import Actor
from tests.chaos.workload import ENDLESS
from tests.commands import command
from tests.servers import GREENROOM, PATIENCE_S, greenroom, serve, wait_until


@contextmanager
def tap(server, folder, *words):
    """Yields a function that returns the lines so far."""
    arguments = [*GREENROOM, "tap", *words, "--port", str(server.port)]
    with (
        (path := folder / "tapped").open("w") as output,
        subprocess.Popen(arguments, stdout=output, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert process.stderr.readline().startswith("Listening")
            for actor in Actor:  # An actor that has answered this has also heard of the tap.
                server.state(actor)
            yield lambda: path.read_text().split("\n")[:-1]
        finally:
            process.terminate()


def test_ps_shows_every_process_of_the_server(tiny_server):
    wait_until(lambda: "executor_standby" in tiny_server.rows())
    with tiny_server.client().completions.create(model="tiny", **ENDLESS):
        rows = json.loads(command("ps", "--json", "--port", tiny_server.port).stdout)
    header, *lines = (line.split() for line in tiny_server.cli("ps").stdout.splitlines())
    assert [row["actor"] for row in rows[:6]] == list(Actor)
    assert len({row["actor"] for row in rows}) == len(rows)
    assert {row["pid"] for row in rows} == {process.pid for process in tiny_server.processes()}
    assert all(row["memory_bytes"] > 1 << 20 for row in rows)
    assert 0 < rows[0]["queue_depth"] <= ENDLESS["n"]
    assert header == ["ACTOR", "PID", "EPOCH", "RESTARTS", "QUEUE", "MEMORY"]
    assert [line[:4] for line in lines[:6]] == [[row["actor"], str(row["pid"]), "1", "0"] for row in rows[:6]]


@pytest.mark.parametrize("words", [["ps"], ["tap"], ["inspect", "scheduler"], ["swap", "scheduler"], ["chaos"]])
def test_a_port_with_no_server_is_one_line(words):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # So that it is no other test's.
        port = taken.getsockname()[1]
        result = greenroom(*words, "--port", port)
    assert (result.returncode, result.stderr) == (1, f"error: no Greenroom server of yours is on port {port}\n")


def test_only_the_owner_can_reach_the_sockets(tiny_server):
    folder = tiny_server.run_folder()
    assert (folder.stat().st_mode & 0o777, (folder / "control").stat().st_mode & 0o777) == (0o700, 0o600)


def test_inspect_shows_each_actors_state_in_the_midst_of_a_request(tiny_server):
    with tiny_server.client().completions.create(model="tiny", **ENDLESS) as stream:
        request_id = next(stream).id
        for actor in Actor:
            shown = json.loads(command("inspect", actor, "--port", tiny_server.port).stdout)
            assert (shown["actor"], shown["epoch"]) == (actor, 1)
            assert (request_id in json.dumps(shown["state"])) == (actor is not Actor.TOKENIZER)


def test_inspecting_leaves_no_socket_open_in_the_actor(tiny_server):
    process = psutil.Process(tiny_server.pids()["kv_manager"])
    before = process.num_fds()
    for _ in range(30):
        tiny_server.state("kv_manager")
    wait_until(lambda: process.num_fds() <= before, timeout_s=20)


def test_tap_shows_a_request_going_round_the_ring_and_no_raw_control_character(tiny_server, tmp_path):
    with tap(tiny_server, tmp_path) as lines:
        tiny_server.client().completions.create(model="tiny", prompt="\x1b[2J\nHi", max_tokens=2)
        ring = {
            "gateway -> tokenizer Request",
            "tokenizer -> gateway Encoded",
            "gateway -> scheduler Sequence",
            "scheduler -> kv_manager Match",
            "scheduler -> executor Step",
            "executor -> scheduler Sampled",
            "scheduler -> detokenizer Tokens",
            "detokenizer -> gateway Delta",
        }
        wait_until(lambda: ring <= {" ".join(line.split()[1:5]) for line in lines()}, lines)
        assert all(re.match(r"\d\d:\d\d:\d\d\.\d{6} ", line) and line.isprintable() for line in lines())


def test_tap_keeps_to_one_actor_and_one_request(tiny_server, tmp_path):
    client = tiny_server.client()
    with (
        client.completions.create(model="tiny", **ENDLESS | {"n": 16}) as other,
        client.completions.create(model="tiny", **ENDLESS) as stream,
    ):
        request_id = next(stream).id
        with tap(tiny_server, tmp_path, "executor", "--request", request_id) as lines:
            wait_until(lambda: len(lines()) > 20)
        assert all("executor" in line.split()[1:4] and request_id in line for line in lines())
        assert next(other).id not in "".join(lines())


@pytest.mark.thorough
def test_tap_follows_a_restart_and_ends_with_the_server(tiny_model):
    with serve(tiny_model) as server:
        arguments = [*GREENROOM, "tap", "executor", "--port", str(server.port)]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            process.stderr.readline()
            server.kill("executor")
            assert any("executor -> scheduler Sampled" in line for line in process.stdout)
            server.stop(SIGINT)
            assert process.wait(PATIENCE_S) == 0


def test_chaos_starts_a_server_kills_its_actors_and_finds_the_answers_unchanged(tiny_model):
    keys = {"GREENROOM_API_KEY": "first,second"}
    result = greenroom("chaos", tiny_model, "--kills", 6, "--seed", 1, env=os.environ | keys)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\[SIG[A-Z]+ \w+\]", result.stdout)) == 6
    assert "identical to the calm run" in result.stdout


@pytest.mark.thorough
def test_chaos_fails_when_an_answer_changes(tiny_model, tmp_path):
    (tmp_path / "forgetful.py").write_text(
        "from msgspec.structs import replace\n"
        "from greenroom.actors.detokenizer import Detokenizer\n"
        "class Forgetful(Detokenizer):\n"
        "    def send(self, to, message, epoch=0):\n"
        "        super().send(to, replace(message, text=str(self.epoch % 10) * len(message.text)), epoch)\n"
    )
    with serve(tiny_model) as server:
        assert server.cli("swap", "detokenizer", "forgetful:Forgetful", cwd=tmp_path).returncode == 0
        result = server.cli("chaos", "--kills", 12, "--seed", 1)
    assert "detokenizer]" in result.stdout
    assert result.returncode == 1
    assert "differ from the calm run, with --seed 1" in result.stderr
