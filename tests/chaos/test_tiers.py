"""Real servers whose pages go to host memory and to a disk folder."""

import json
import os
import shutil
from signal import SIGKILL, SIGSEGV

import pytest
import zmq

from tests.calls import metric
from tests.chaos.workload import FLAGS, calm_answers, under_load
from tests.checkpoints import tiny_checkpoint
from tests.disks import page_files
from tests.models.families.saved import Saved
from tests.models.families.tiny import qwen3_5
from tests.routers import Mirror, reserved_port
from tests.servers import ONE_THREAD, greenroom, serve, wait_until

PROMPT = {"prompt": list(range(10, 210)), "seed": 1, "max_tokens": 8, "logprobs": 2}
CACHED_TOKENS = 192


def ask(server, **fields):
    return calm_answers(server, {"": PROMPT | fields})[""]


def on_disk(model, folder, *flags):
    return serve(model, *ONE_THREAD, "--kv-disk-folder", folder, "--max-model-len", 256, *flags)


@pytest.fixture(scope="module")
def _written(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    with on_disk(tiny_model, folder) as server:
        return folder, ask(server)


@pytest.fixture
def written(_written, tmp_path):
    """The folder of a server that has stopped, and its answer."""
    return shutil.copytree(_written[0], tmp_path / "kv"), _written[1]


def test_a_prompt_outlives_the_server_and_a_journal_of_its_return_replays(tiny_model, written, tmp_path):
    folder, cold = written
    with on_disk(tiny_model, folder, "--record", tmp_path / "journal") as server:
        assert ask(server, cache_salt="another").cached_tokens == 0
        warm = ask(server)
        assert (warm, cold.cached_tokens, warm.cached_tokens) == (cold, 0, CACHED_TOKENS)
        assert metric(server, "greenroom_kv_tier_read_bytes_total", tier="disk") > 0
    shutil.rmtree(folder)
    for actor in "kv_manager", "executor":
        replayed = greenroom("replay", tmp_path / "journal", actor)
        assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_damaged_pages_and_a_lost_folder_only_cost_time(tiny_model, written):
    folder, cold = written
    for number, path in enumerate(page_files(folder)):
        data = path.read_bytes()
        path.write_bytes(data[:-1] if number % 2 else data[:-1] + bytes([data[-1] ^ 1]))
    with on_disk(tiny_model, folder) as server:
        again = ask(server)
        assert (again, again.cached_tokens) == (cold, 0)
        server.wait_until_idle()
        assert metric(server, "greenroom_kv_tier_faults_total", tier="disk") > 0
        shutil.rmtree(folder)
        folder.touch()
        assert ask(server, cache_salt="new") == cold
        assert not any(server.restarts().values())


@pytest.mark.thorough
def test_other_weights_of_the_same_shape_find_nothing(written, tmp_path):
    with on_disk(tiny_checkpoint(tmp_path / "other", seed=1), written[0]) as server:
        assert ask(server).cached_tokens == 0


@pytest.mark.thorough
def test_a_hybrids_state_outlives_the_server(tmp_path):
    model, found = Saved(qwen3_5.CASES[0], tmp_path / "hybrid").folder, []
    for _ in range(2):
        with on_disk(model, tmp_path / "kv") as server:
            found.append(ask(server))
    assert (found[1], found[1].cached_tokens) == (found[0], CACHED_TOKENS)


@pytest.fixture(scope="module")
def cramped(tiny_model, tiny_adapters, tmp_path_factory):
    """A server with small tiers, its disk's folder, and the port of its KV events."""
    folder = tmp_path_factory.mktemp("kv")
    tiers = "--kv-offloading-size", 0.0002, "--kv-disk-folder", folder, "--kv-disk-bytes", "4M"
    small = "--max-model-len", 512, "--kv-cache-memory-bytes", "300K"
    with reserved_port() as port:
        events = "--kv-events-config", json.dumps({"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port}"})
        with serve(tiny_model, *FLAGS, *ONE_THREAD, *tiny_adapters, *tiers, *small, *events) as server:
            yield server, folder, port


def test_requests_outlive_kills_while_their_pages_come_and_go(cramped, calm):
    server, folder, _ = cramped
    with under_load(server, calm) as load:
        for actor, number in ("kv_manager", SIGKILL), ("executor", SIGSEGV), ("scheduler", SIGKILL):
            load.wait_for_answers()
            server.kill(actor, number)
        load.wait_for_answers()
    for tier in "host", "disk":
        assert metric(server, "greenroom_kv_tier_read_bytes_total", tier=tier) > 0
    server.wait_until_idle()
    assert sum(map(os.path.getsize, page_files(folder))) <= 4 << 20


def test_a_router_follows_the_cache_through_a_kill_of_its_manager(cramped):
    server, _, port = cramped
    prompt, mirror, numbers = PROMPT["prompt"], Mirror(), []
    cold = ask(server)
    with zmq.Context() as context, context.socket(zmq.SUB) as router:
        router.subscribe(b"")
        router.connect(f"tcp://127.0.0.1:{port}")

        def expects(tokens, adapter=None):
            while router.poll(0):
                _, number, payload = router.recv_multipart()
                numbers.append(number)
                mirror.read(payload)
            return mirror.cached_tokens(prompt, adapter) == tokens

        wait_until(lambda: expects(CACHED_TOKENS), "news of what was cached before the router came")
        assert ask(server).cached_tokens == CACHED_TOKENS
        server.wait_until_idle()
        server.kill("kv_manager")
        wait_until(lambda: expects(0), "news that all was cleared")
        ask(server, cache_salt="secret")
        ask(server, model="red")
        wait_until(lambda: expects(CACHED_TOKENS, "red"), "news of the adapter's pages")
        assert expects(0)
        assert ask(server) == cold
        wait_until(lambda: expects(CACHED_TOKENS), "news of the pages that came back from the disk")
    assert numbers == sorted(set(numbers)), "a router would drop batches as repeats"
