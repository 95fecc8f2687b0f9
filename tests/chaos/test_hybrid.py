"""A hybrid under signals. Its state is updated in place, so a step that was cut short can't just be redone."""

from signal import SIGKILL, SIGSEGV

import pytest

from tests.chaos.workload import BODIES, FLAGS, calm_answers, under_load
from tests.models.families.saved import Saved
from tests.models.families.tiny import qwen3_5
from tests.servers import FIVE, serve

SOME = {name: BODIES[name] for name in ["shared prefix, first", "shared prefix, second", "several choices", "grammar"]}
# The stop string never comes. With it admission expects 256 tokens, so two get in that 40 pages cannot hold.
GROWING = {
    seed: {"prompt": [40 + seed], "seed": seed, "max_tokens": 400, "ignore_eos": True, "stop": "\0\0\0", "logprobs": 0}
    for seed in range(2)
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = Saved(qwen3_5.CASES[0], tmp_path_factory.mktemp("hybrid")).folder
    with serve(model, *FLAGS, "--max-model-len", 448, "--kv-cache-memory-bytes", "480K") as server:
        yield server


def one_by_one(server, bodies):
    return {name: calm_answers(server, {name: body | {"cache_salt": f"{name}"}})[name] for name, body in bodies.items()}


def test_a_prompt_resumes_from_a_checkpoint_that_outlives_the_executor(server):
    bodies = {"": {"prompt": list(range(10, 110)), "max_tokens": 8, "seed": 0, "logprobs": 1}}
    cold = calm_answers(server, bodies)[""]
    server.kill("executor")
    cached = calm_answers(server, bodies)[""]
    assert (cached, cold.cached_tokens, cached.cached_tokens) == (cold, 0, 96)


def test_preemption_changes_nothing(server):
    server.kill("scheduler")  # It forgets how long answers have been.
    server.pids()
    crowded = calm_answers(server, GROWING)
    assert server.state("scheduler")["preemptions"]
    assert crowded == one_by_one(server, GROWING)


def test_requests_outlive_each_actor(server):
    restarts = sum(server.restarts().values())
    with under_load(server, one_by_one(server, SOME), SOME) as load:
        for actor, number in [*((actor, SIGKILL) for actor in FIVE), ("executor", SIGSEGV)]:
            server.kill(actor, number)
            load.wait_for_answers()
    assert sum(server.restarts().values()) == restarts + 6
