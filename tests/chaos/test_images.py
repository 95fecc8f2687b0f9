"""Each actor's death while an image is being encoded, and while it is being answered."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.workload import calm_answers, under_load
from tests.servers import FIVE, ONE_THREAD, serve, wait_until
from tests.vision import noise, tiny_gemma3, user_says

# A step is shorter than an image's tokens, which can't be split, and the encoder's cache holds two images.
FLAGS = ("--max-num-seqs", 4, "--max-num-batched-tokens", 12, "--encoder-cache-bytes", 0, "--max-model-len", 256)
ACTORS = [*FIVE, "gateway"]


def body(*parts, **fields):
    return {"messages": user_says(*parts), "max_tokens": 24, "ignore_eos": True, "logprobs": True, "seed": 1} | fields


BODIES = {
    "one": body("What is this?", noise(seed=0)),
    "another": body("What is this?", noise(seed=1)),
    "several": body(noise(seed=2), "and", noise(seed=3), noise(seed=0), n=2),
    "none": body("Hello."),
}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("tower") / "gate"


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    model = tiny_gemma3(tmp_path_factory.mktemp("gemma3"))
    with serve(model, *FLAGS, *ONE_THREAD, env={"TOWER_GATE": str(gate)}) as server:
        server.swap("executor", "tests.chaos.held_tower:Held")
        yield server


@pytest.mark.parametrize("actor", ACTORS)
def test_a_request_outlives_a_death_in_mid_encode(server, gate, actor):
    parts = "Compare", *(noise(seed=f"{actor} {number}") for number in range(3))
    gate.write_text("")
    with ThreadPoolExecutor() as threads:
        try:
            asked = threads.submit(calm_answers, server, {"": body(*parts)})
            wait_until(lambda: gate.read_text().endswith("\n"), "the tower")
            assert int(gate.read_text()) == server.rows()["executor"].pid
            server.kill(actor)
        finally:
            gate.unlink()
    afresh = calm_answers(server, {"": body(*parts, cache_salt="afresh")})
    assert (asked.result(), afresh[""].cached_tokens) == (afresh, 0)
    server.wait_until_idle()


def test_answers_outlive_each_actor(server):
    restarts = server.restarts()
    with under_load(server, calm_answers(server, BODIES), BODIES, may_be_cut=True) as load:
        for actor in ACTORS:
            assert not load.resumes
            load.wait_for_events()
            server.kill(actor)
            load.wait_for_answers()
    assert server.restarts() == {actor: count + 1 for actor, count in restarts.items()}
