"""One server of two replicas, in one story: they give the same tokens, one is wiped out, and they are rolled."""

import asyncio
import json
import os
import re
import signal

import msgspec
import pytest
import zmq

from greenroom.gateway.cli.streams import open_session, read_stream
from tests.calls import call, metric
from tests.chaos.workload import BODIES, FLAGS, answers, calm_answers, under_load
from tests.commands import command
from tests.routers import Mirror, reserved_pair
from tests.servers import ONE_THREAD, serve, wait_until

FEW = {name: BODIES[name] for name in ("greedy", "held-back text", "several choices", "grammar", "adapter")}
UPGRADE = """
from greenroom.actors.detokenizer import Detokenizer

class Upgraded(Detokenizer):
    def _begin(self, begin):
        super()._begin(begin)
        assert {sound}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def events_port():
    with reserved_pair() as port:
        yield port


@pytest.fixture(scope="module")
def pair(tiny_model, tiny_adapters, folder, events_port):
    flags = "--data-parallel-size", 2, "--record", folder / "journal", "--kv-cache-memory-bytes", "32M"
    flags += "--kv-events-config", json.dumps({"enable_kv_cache_events": True, "endpoint": f"tcp://*:{events_port}"})
    with serve(tiny_model, *FLAGS, *ONE_THREAD, *tiny_adapters, *flags, env={"PYTHONPATH": str(folder)}) as server:
        yield server


def cli(server, *arguments):
    return command(*arguments, "--port", server.port)


def rows_of(server, replica):
    return [row for row in server.replica(replica).rows().values() if row.replica == replica]


def health(server):
    return json.loads(call(server, "/health").text)["status"]


def test_two_replicas_share_the_work_and_give_the_tokens_of_one(pair, calm):
    assert answers(pair) == calm
    assert all(metric(pair, "greenroom_computed_tokens_total", engine=engine) > 100 for engine in "01")
    assert not re.search(r"finished .* replica=", pair.log), "the gateway takes itself for a replica"
    assert [card.id for card in pair.client().models.list()].count(pair.model) == 1
    assert {line.split()[-1] for line in cli(pair, "ps").stdout.splitlines()} == {"REPLICA", "-", "0", "1"}
    assert "give --replica with one of 0, 1" in cli(pair, "inspect", "scheduler").stderr
    assert json.loads(cli(pair, "inspect", "tokenizer", "--replica", 1).stdout)["epoch"] == 1
    for number, cast in zip((0, 1), call(pair, "/scene").json["casts"], strict=True):
        assert {one["actor"]: one["pid"] for one in cast["lineup"]["figures"]} == pair.replica(number).pids()


def test_each_replica_publishes_its_own_cache_and_a_prompt_returns_to_the_one_that_has_it(pair, events_port):
    prompts = [list(range(first, first + 200)) for first in range(10, 14)]
    bodies = {prompt[0]: {"prompt": prompt, "seed": 1, "max_tokens": 2} for prompt in prompts}
    mirrors = Mirror(), Mirror()
    calm_answers(pair, bodies)
    with zmq.Context() as context, context.socket(zmq.SUB) as first, context.socket(zmq.SUB) as second:
        for number, router in enumerate((first, second)):
            router.subscribe(b"")
            router.connect(f"tcp://127.0.0.1:{events_port + number}")

        def each_is_in_one_cache():
            for number, router in enumerate((first, second)):
                while router.poll(0):
                    mirrors[number].read(payload := router.recv_multipart()[2])
                    assert msgspec.msgpack.decode(payload)[2] == number
            places = [sorted(mirror.cached_tokens(prompt) for mirror in mirrors) for prompt in prompts]
            return all(mirror.blocks for mirror in mirrors) and places == [[0, 192]] * 4

        wait_until(each_is_in_one_cache, "news from both replicas")
    assert [answer.cached_tokens for answer in calm_answers(pair, bodies).values()] == [192] * 4


def test_a_stream_goes_on_elsewhere_when_every_process_of_its_replica_is_killed(pair, folder):
    body = {"prompt": "Once", "seed": 1, "n": 16, "max_tokens": 250, "ignore_eos": True}
    [expected], victims = calm_answers(pair, {"long": body}).values(), []

    def wipe_out(text):
        if not victims:
            rows = [row for number in (0, 1) for row in rows_of(pair, number)]
            victims.extend({row.replica for row in rows if row.actor == "scheduler" and row.queue_depth})
            for pid in (row.pid for row in rows if row.replica in victims):
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda: health(pair) == "degraded")

    async def stream():
        async with open_session(pair.url) as http:
            return await read_stream(http, body, wipe_out)

    moved = asyncio.run(stream())
    assert (moved, moved.resumes, len(victims)) == (expected, 0, 1)
    assert re.search(rf"moving requests .* replica={victims[0]} requests=\d+", pair.log)
    wait_until(lambda: health(pair) == "ok" and metric(pair, "greenroom_replica_healthy") == 2)
    for number in (0, 1):
        assert "all match" in command("replay", folder / "journal", "gateway", "--replica", number).stdout
    assert "give --replica with one of 0, 1" in command("trace", folder / "journal").stderr


def test_replicas_drain_and_roll_under_load_and_one_that_fails_its_canary_stops_the_roll(pair, calm, folder):
    (upgrade := folder / "upgrade.py").write_text(UPGRADE.format(sound=True))
    with under_load(pair.replica(1), calm, FEW):
        assert cli(pair, "scale", 1).stdout == "The replicas are now 0.\n"
        pair.replica(0).swap("detokenizer", "upgrade:Upgraded")
        assert cli(pair, "roll").stdout == "The replicas are now 1.\n"
    assert not rows_of(pair, 0)
    pids = pair.replica(1).pids()
    upgrade.write_text(UPGRADE.format(sound=False))
    refusal = cli(pair, "roll").stderr
    assert "A test request failed" in refusal and "0 of 1 had been replaced; the replicas are now 1" in refusal
    assert (pair.replica(1).pids(), health(pair), rows_of(pair, 0)) == (pids, "ok", [])
    assert answers(pair, FEW) == {name: calm[name] for name in FEW}
