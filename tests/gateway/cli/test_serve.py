"""`greenroom serve`, from its first line to its last process."""

import json
import os
import re
import shlex
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import openai
import psutil
import pytest

from tests.chaos.workload import ENDLESS
from tests.checkpoints import tiny_checkpoint
from tests.mock_hub import mock_hub
from tests.servers import GREENROOM, ONE_THREAD, PATIENCE_S, serve, start, wait_until


def refusal(model, *flags, env=None):
    """The one line that a server which can't start ends with."""
    with start(model, *flags, env=env) as server:
        assert server.process.wait(PATIENCE_S) == 1
        *progress, last = server.log.splitlines()
    assert all(line.startswith(("Starting", "Loading", "Weights", "KV cache")) for line in progress), progress
    assert last.startswith("error: ")
    return last


def test_start_up_shows_progress_and_ends_with_a_curl_line_that_works(tiny_server):
    assert "Loading weights: 100%" in tiny_server.log
    _, url, *_, body = shlex.split(re.search(r"^curl .*", tiny_server.log, re.MULTILINE)[0])
    status, text = tiny_server.request(url.removeprefix(tiny_server.url), json.loads(body))
    assert (status, json.loads(text)["object"]) == (200, "chat.completion")


def test_an_unknown_model_is_one_line(tmp_path):
    with mock_hub({}, tmp_path) as hub:
        assert "unknown model nobody/nothing" in refusal("nobody/nothing", env=hub.environment)
    assert "there is no folder ./nothing" in refusal("./nothing")


@pytest.mark.thorough
def test_an_unknown_architecture_is_one_line(tmp_path):
    model = tiny_checkpoint(tmp_path, architectures=["WombatForCausalLM"], model_type="wombat")
    assert "WombatForCausalLM is not supported" in refusal(model)


@pytest.mark.thorough(but=["tokenizer*"])
@pytest.mark.parametrize(("file", "cause"), [("model.safetensors", "is cut off"), ("tokenizer.json", "tokenizer")])
def test_a_cut_off_file_is_one_line(tmp_path, file, cause):
    path = tiny_checkpoint(tmp_path) / file
    os.truncate(path, path.stat().st_size // 2)
    line = refusal(tmp_path)
    assert cause in line
    assert ".py:" not in line


def test_a_port_in_use_is_one_line(tiny_model, tiny_server):
    assert f"port {tiny_server.port} is already in use" in refusal(tiny_model, "--port", tiny_server.port)


def test_while_it_downloads_it_holds_its_port_and_is_alive_but_not_ready(tiny_model, tmp_path):
    hub_with_a_stall = mock_hub({"some/model": tiny_model}, tmp_path, stalled="model.safetensors")
    with hub_with_a_stall as hub, socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        with start("some/model", "--port", port := rival.getsockname()[1], env=hub.environment) as server:
            server.url = f"http://127.0.0.1:{port}"
            wait_until(lambda: "model.safetensors" in hub.downloads)
            assert (server.probes(), server.health()) == ((200, 503), 503)
            with pytest.raises(openai.InternalServerError, match="The model is starting"):
                server.client().completions.create(model="some/model", prompt="Hi" * 1_000_000)
            with pytest.raises(OSError, match="in use"):
                rival.listen()


def test_too_little_memory_is_one_line(tiny_model):
    assert "not enough memory" in refusal(tiny_model, "--kv-cache-memory-bytes", "900T")


def test_a_folder_that_cannot_be_recorded_to_is_one_line(tiny_model):
    assert "can't record to" in refusal(tiny_model, "--record", tiny_model / "config.json" / "journal")


def test_a_process_that_is_killed_while_it_loads_is_one_line(tiny_model):
    with start(tiny_model) as server:
        wait_until(lambda: [child for child in server.processes() if "executor" in child.cmdline()])[0].kill()
        assert server.process.wait(PATIENCE_S) == 1
        assert server.log.splitlines()[-1].endswith("the machine may be out of memory")


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGHUP], ids=lambda number: number.name)
def test_a_signal_to_the_whole_group_while_loading_ends_it_quietly(tiny_model, number):
    with start(tiny_model) as server:
        wait_until(lambda: len(server.processes()) > 2)
        folder = server.run_folder()
        os.killpg(server.pid, number)
        assert server.process.wait(PATIENCE_S) == 0
        assert "Traceback" not in server.log
        assert not folder.exists()


@pytest.mark.parametrize("number", [SIGINT, SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_a_download_that_has_stalled(tiny_model, tmp_path, number):
    hub_with_a_stall = mock_hub({"some/model": tiny_model}, tmp_path, stalled="model.safetensors")
    with hub_with_a_stall as hub, start("some/model", env=hub.environment) as server:
        wait_until(lambda: "model.safetensors" in hub.downloads)
        assert server.stop(number) == 0
        assert "Traceback" not in server.log


@pytest.mark.thorough
def test_ctrl_c_ends_open_streams_with_an_error_at_once(tiny_model):
    with serve(tiny_model, "--shutdown-timeout", 1000) as server:
        stream = server.client().completions.create(model=server.model, **ENDLESS)
        next(stream)
        os.killpg(server.pid, SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(PATIENCE_S) == 0
        assert "Traceback" not in server.log


@pytest.mark.thorough(but=["to every process"])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the supervisor", "to every process"])
def test_sigterm_lets_open_and_queued_requests_finish_and_takes_no_more(tiny_model, send):
    body = {"prompt": "Hi", "n": 4, "max_tokens": 1000, "seed": 0, "ignore_eos": True}
    flags = (*ONE_THREAD, "--shutdown-timeout", 1000, "--max-num-seqs", 2)
    with serve(tiny_model, *flags) as server, ThreadPoolExecutor() as threads:
        completions = server.client().completions
        calm = json.loads(server.request("/v1/completions", body)[1])["choices"]
        reply = threads.submit(server.request, "/v1/completions", body)
        wait_until(lambda: server.rows()["gateway"].queue_depth, "the request to be ahead of the endless one")
        with completions.create(model=server.model, **ENDLESS) as keeps_it_draining:
            wait_until(lambda: server.rows()["gateway"].queue_depth > ENDLESS["n"])
            send(server.pid, SIGTERM)
            wait_until(lambda: server.health() == 503)
            assert server.probes() == (200, 503)
            assert server.request("/v1/completions", body)[0] == 503
            assert "shutting down" in server.cli("swap", "scheduler").stderr
            next(keeps_it_draining)
        assert json.loads(reply.result()[1])["choices"] == calm
        assert server.process.wait(PATIENCE_S) == 0


@pytest.mark.thorough(but=["it runs out"])
@pytest.mark.parametrize(("grace_s", "signals"), [(0.3, 1), (1000, 2)], ids=["it runs out", "a second signal"])
def test_requests_get_an_error_when_the_grace_period_ends(tiny_model, grace_s, signals):
    with serve(tiny_model, "--shutdown-timeout", grace_s) as server:
        stream = server.client().completions.create(model=server.model, **ENDLESS)
        for _ in range(signals):
            os.kill(server.pid, SIGTERM)
            wait_until(lambda: "shutting down" in server.log)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(PATIENCE_S) == 0


@pytest.mark.thorough
def test_nothing_outlives_a_supervisor_that_is_killed_while_loading(tiny_model):
    with start(tiny_model) as server:
        wait_until(lambda: len(server.processes()) > 6)
        folder = server.run_folder()
        server.stop(SIGKILL)
    assert not folder.exists()


def test_nothing_outlives_a_supervisor_that_is_killed_while_streaming_and_the_port_is_free(tiny_model):
    with serve(tiny_model) as server:
        stream = server.client().completions.create(model=server.model, **ENDLESS)
        next(stream)
        psutil.Process(server.rows()["executor_understudy"].pid).suspend()
        server.stop(SIGKILL)
        with pytest.raises(Exception, match=r"(?i)connection|closed"):
            list(stream)
    with serve(tiny_model, "--port", server.port) as successor:
        assert successor.health() == 200


@pytest.mark.thorough
def test_a_server_goes_on_after_ctrl_z_and_fg(tiny_model):
    with serve(tiny_model, "--hang-timeout", 2) as server:
        pids = server.pids()
        os.killpg(server.pid, SIGSTOP)
        time.sleep(2.5)
        os.killpg(server.pid, SIGCONT)
        assert server.client().completions.create(model=server.model, prompt="Hi", max_tokens=500).choices
        assert server.pids() == pids


@pytest.mark.thorough
def test_a_log_that_nobody_reads_any_more_costs_no_request(tiny_model):
    command = [*GREENROOM, "serve", tiny_model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"(http://\S+)\. Open", line) for line in process.stdout)))[1]
            process.stderr.close()
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
            assert client.completions.create(model=str(tiny_model), prompt="Hi", max_tokens=1).choices
        finally:
            process.terminate()
    assert process.returncode == 0


def test_there_are_no_more_compute_threads_than_cores_allowed(tiny_model):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with serve(tiny_model, env={"OMP_NUM_THREADS": "64", "RAYON_NUM_THREADS": "64"}) as server:
            server.client().completions.create(model=server.model, prompt=["Hello there. " * 100] * 4, max_tokens=4)
            for process in server.processes():
                names = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")]
                assert len([name for name in names if not name.startswith("ZMQbg")]) == 1, names
    finally:
        os.sched_setaffinity(0, cores)
