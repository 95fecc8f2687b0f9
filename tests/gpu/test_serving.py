"""A tiny model served through the Triton backend: on a GPU, or else in the interpreter over the stand-in driver."""

import asyncio
import os
import re
from pathlib import Path

import psutil
import pytest

from greenroom.gateway.cli.streams import open_session, read_stream
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.messages.sampling import Sampling
from greenroom.models.runner import Chunk
from tests.chaos.workload import calm_answers
from tests.checkpoints import tiny_checkpoint
from tests.loras import write_adapter
from tests.models.arena import Arena
from tests.servers import serve, wait_until

needs_the_stand_in = pytest.mark.skipif(not INTERPRETED, reason="it plays the driver's part")

PROMPT = list(range(10, 24))  # The answer crosses into a second page.
COMMON = {"max_tokens": 5, "ignore_eos": True, "logprobs": 1}
BODIES = {
    "greedy": {"prompt": PROMPT, "temperature": 0, **COMMON},
    "sampled": {"model": "red", "prompt": [50, 51, 52], "seed": 1, **COMMON},
    "constrained": {"prompt": [60], "seed": 2, "structured_outputs": {"regex": "[a-f]-[0-9]"}, "logprobs": 1},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 260, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), dtype="float16", **sizes, **heads)


@pytest.fixture(scope="module")
def server(folder, stand_in):
    flags = ["--device", "cuda", "--max-model-len", 20, "--max-num-seqs", 3, "--max-num-batched-tokens", 16]
    flags += ["--lora-modules", f"red={write_adapter(folder / 'red', folder, targets=('v_proj',))}"]
    env = {}
    if INTERPRETED:
        flags += ["--gpu-memory-utilization", 0.25]
        path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("stand_in")), os.getenv("PYTHONPATH")]))
        env = {"STAND_IN": str(stand_in), "PYTHONPATH": path}
    with serve(folder, *flags, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def calm(server):
    return calm_answers(server, BODIES)


def answer_through(server, mishap):
    """The greedy answer, with a mishap after its first token, once a standby is ready."""
    wait_until(lambda: "executor_standby" in server.rows())
    mishaps = [mishap]

    async def ask():
        async with open_session(server.url) as http:
            return await read_stream(http, BODIES["greedy"], lambda text: mishaps and mishaps.pop()())

    return asyncio.run(ask())


def generation(server):
    return server.snapshot("scheduler")["roster"].get("generation", 0)


def maps(server, name):
    return Path(f"/proc/{server.rows()[name].pid}/maps").read_text()


def test_the_fingerprint_names_the_kernels_and_a_float16_checkpoint_stays_as_it_is(server):
    fingerprint = server.client().completions.create(model=server.model, prompt=[1], max_tokens=1).system_fingerprint
    assert re.fullmatch(r"gr-(interpreter|sm_\d+|gfx\w+)-triton\d+_\d+_\w+-float16-[0-9a-f]{12}", fingerprint)
    assert "same-tokens check failed" not in server.log


def test_an_answer_is_the_same_alone_and_in_a_batch(server, calm):
    for name in ("greedy", "sampled"):
        assert calm_answers(server, {name: BODIES[name]})[name] == calm[name]
    assert re.fullmatch("[a-f]-[0-9]", "".join(part["text"] for part in calm["constrained"].choices[0]))


def test_the_answer_is_that_of_the_cpu_to_within_the_precision(folder, calm):
    tokens, expected = list(PROMPT), []
    with Arena(folder) as arena:
        runner = arena.runner()
        for _ in range(COMMON["max_tokens"]):
            (pick,) = runner.run([Chunk(tokens, 0, [[0, 1]], Sampling(temperature=0, top_logprobs=0))])
            tokens.append(pick.token)
            expected.append(pick.logprobs.chosen)
    parts = [part["logprobs"] for part in calm["greedy"].choices[0] if part["logprobs"]]
    assert [logprob for part in parts for logprob in part["token_logprobs"]] == pytest.approx(expected, abs=0.02)


def test_the_standby_takes_over_the_cache_of_a_killed_executor(server, calm):
    pids, before = {}, generation(server)

    def kill():
        pids.update({name: row.pid for name, row in server.rows().items()})
        server.kill("executor")

    assert answer_through(server, kill) == calm["greedy"]
    assert (server.pids()["executor"], generation(server)) == (pids["executor_standby"], before)


@needs_the_stand_in
def test_a_device_error_ends_the_executor_and_the_cache_is_distrusted(server, calm, stand_in):
    before = generation(server)
    assert answer_through(server, (stand_in / "fault").touch) == calm["greedy"]
    assert generation(server) == before + 1
    assert "DeviceError" in server.log


@needs_the_stand_in
def test_weights_are_read_only_and_the_cache_gets_what_two_executors_leave(server):
    assert sorted(re.findall(r" (r.-)s .*stand-in-gpu", maps(server, "executor"))) == ["r--", "rw-"]
    # A quarter of 64 MiB, less the weights and the 2 MiB of each context.
    assert re.search(r"KV cache: up to 1(1\.9|2\.0) MiB", server.log)


def test_no_process_that_forks_has_used_the_driver_and_the_supervisor_keeps_the_memory(server, stand_in):
    assert not re.search("libtorch|libcuda", maps(server, "supervisor"))
    understudy = psutil.Process(server.rows()["executor_understudy"].pid)
    held = [str(link.readlink()) for link in Path(f"/proc/{understudy.pid}/fd").iterdir()]
    assert not [name for name in held if re.search("/dev/nvidia|/dev/kfd|stand-in-gpu", name)]
    if INTERPRETED:
        assert str(stand_in) in maps(server, "executor")
        assert str(stand_in) not in maps(server, "executor_understudy")
        held = [str(link.readlink()) for link in Path(f"/proc/{server.pid}/fd").iterdir()]
        assert sum("stand-in-gpu" in name for name in held) == 2
