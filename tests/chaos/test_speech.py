"""Recordings of many windows, on a tiny Whisper whose pages are so few that they queue and spill to the host."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGSEGV

import openai
import pytest

from tests.calls import metric
from tests.servers import FIVE, ONE_THREAD, serve, wait_until
from tests.speech.reference import as_compared, segments_of
from tests.speech.sounds import encode, silence, warble
from tests.speech.tiny import tiny_whisper

FLAGS = ("--max-num-seqs", 4, "--max-num-batched-tokens", 24, "--kv-cache-memory-bytes", "200K")
TIERS = ("--kv-offloading-size", 0.01)
LONG = warble(3.5)
ORDERS = {
    "long": {"file": encode(LONG), "response_format": "verbose_json"},
    "the same audio": {"file": encode(LONG), "response_format": "verbose_json", "prompt": "Hi", "language": "de"},
    "short": {"file": encode(warble(0.7, 1)), "include": ["logprobs"]},
    "sampled": {"file": encode(warble(2, 2)), "include": ["logprobs"], "temperature": 1},
    "streamed": {"file": encode(warble(2.5, 3), "flac", "flac"), "include": ["logprobs"], "stream": True},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return folder, tiny_whisper(folder)


@pytest.fixture(scope="module")
def server(saved):
    with serve(saved[0], *ONE_THREAD, *FLAGS, *TIERS) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def alone(client):
    return {name: ask(client, name, salt=name) for name in ORDERS}


def ask(client, name, salt=""):
    reply = client.audio.transcriptions.create(model="", **ORDERS[name], extra_body={"seed": 1, "cache_salt": salt})
    return list(reply) if ORDERS[name].get("stream") else reply


def test_seeking_matches_transformers(saved, alone):
    segments = alone["long"].segments
    assert len({segment.seek for segment in segments}) >= 4
    assert as_compared(saved[1], segments) == segments_of(saved[1], LONG)


def test_load_and_caching_change_nothing(server, client, alone):
    with ThreadPoolExecutor(2 * len(ORDERS)) as threads:
        for _ in range(2):
            assert list(threads.map(lambda name: ask(client, name), [*ORDERS] * 2)) == [*alone.values()] * 2
    assert metric(server, "greenroom_kv_tier_read_bytes_total", tier="host")


def test_a_timeout_is_for_all_the_windows_together(server, client):
    file = encode(silence(300), "flac", "flac")
    with pytest.raises(openai.InternalServerError, match="timed out after 1 s"):
        client.audio.transcriptions.create(model="", file=file, extra_body={"timeout": 1})
    server.wait_until_idle()


def test_recordings_outlive_each_actor(server, client, alone):
    restarts, finished, stopping = sum(server.restarts().values()), Counter(), threading.Event()

    def keep_asking(name):
        while not stopping.is_set():
            assert ask(client, name) == alone[name]
            finished[name] += 1

    def all_have_moved_on(before):
        assert not [future.result() for future in asking if future.done()]
        return all(finished[name] > before[name] for name in ORDERS)

    with ThreadPoolExecutor(len(ORDERS)) as threads:
        asking = [threads.submit(keep_asking, name) for name in ORDERS]
        try:
            for actor, number in [*((actor, SIGKILL) for actor in FIVE), ("executor", SIGSEGV)]:
                server.kill(actor, number)
                wait_until(lambda before=+finished: all_have_moved_on(before), "answers")
        finally:
            stopping.set()
    assert [future.result() for future in asking] == [None] * len(ORDERS)
    server.wait_until_idle()
    assert sum(server.restarts().values()) == restarts + 6
