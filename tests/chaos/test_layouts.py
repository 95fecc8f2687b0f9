"""Each kind of model in real ranks: the answers of one device, through the death of every rank.

Most cases need GREENROOM_TEST_THOROUGH=1.
"""

import json
import re
from dataclasses import replace
from functools import cache
from signal import SIGKILL, SIGSEGV, SIGSTOP

import pytest

from greenroom import Engine
from greenroom.actors.executor.loader import PRIVATE_VARIABLE
from tests.chaos import test_images, test_speech
from tests.chaos.workload import BODIES, FLAGS, answers, calm_answers, under_load
from tests.checkpoints import tiny_checkpoint
from tests.loras import adapter_flags
from tests.models.families.saved import Saved
from tests.models.families.tiny import fallback, mixtral, qwen3_5
from tests.models.pooling.rig import vectors
from tests.pooling import TEXTS, tiny_qwen3_embedding
from tests.servers import ONE_THREAD, serve
from tests.speech.tiny import tiny_whisper
from tests.vision import tiny_gemma3

PLAIN = {name: body for name, body in BODIES.items() if "model" not in body}
SOME = {name: BODIES[name] for name in ("shared prefix, first", "several choices", "grammar", "prompt logprobs")}


HYBRID = replace(qwen3_5.CASES[3], options=qwen3_5.MOE | {"linear_num_key_heads": 2})
(FALLBACK,) = (case for case in fallback.CASES if case.name == "phi")


def dense(folder, *flags):
    return (model := tiny_checkpoint(folder / "model", head_dim=16), *adapter_flags(folder, model), *flags), BODIES


def drafted(folder):
    return dense(folder, "--speculative-config", json.dumps({"model": str(folder / "model")}))


MODELS = {
    "dense": dense,
    "drafted": drafted,
    "quantized": lambda folder: dense(folder, "--quantization", "int8", "--kv-cache-dtype", "fp8"),
    "experts": lambda folder: ((Saved(mixtral.CASES[0], folder).folder,), PLAIN),
    "hybrid with experts": lambda folder: ((Saved(HYBRID, folder).folder,), SOME),
    "fallback": lambda folder: ((Saved(FALLBACK, folder).folder,), SOME),
    "images": lambda folder: ((tiny_gemma3(folder),), test_images.BODIES),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def ask_one_device(model):
        arguments, bodies = MODELS[model](tmp_path_factory.mktemp("layouts"))
        with serve(*arguments, *ONE_THREAD) as server:
            return arguments, bodies, calm_answers(server, bodies)

    return ask_one_device


@pytest.mark.parametrize(
    ("model", "slices", "stages", "deals_experts"),
    [
        ("hybrid with experts", 2, 1, True),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("dense", 2, 1, False),
                ("dense", 1, 2, False),
                ("drafted", 2, 2, False),
                ("quantized", 2, 1, False),
                ("experts", 2, 1, False),
                ("experts", 2, 2, True),
                ("hybrid with experts", 1, 2, False),
                ("fallback", 2, 1, False),
                ("images", 2, 2, False),
            ]
        ),
    ],
)
def test_the_answers_are_those_of_one_device_whichever_rank_dies(reference, model, slices, stages, deals_experts):
    arguments, bodies, calm = reference(model)
    layout = ["--tensor-parallel-size", slices, "--pipeline-parallel-size", stages]
    with serve(*arguments, *FLAGS, *layout, *["--enable-expert-parallel"] * deals_experts) as server:
        assert answers(server, bodies) == calm
        deaths = [*((rank, SIGKILL) for rank in range(slices * stages)), (0, SIGSTOP), (1, SIGSEGV)]
        with under_load(server, calm, bodies) as load:
            for rank, number in deaths:
                server.rank(rank).kill("executor", number)
                load.wait_for_events(30)
        assert server.restarts()["executor"] == len(deaths)


@pytest.mark.thorough
def test_an_engine_of_several_ranks_gives_the_vectors_of_one(tmp_path):
    tiny_qwen3_embedding(tmp_path)
    with Engine(tmp_path, tensor_parallel_size=2, pipeline_parallel_size=2, kv_cache_memory_bytes="8M") as engine:
        assert [result.outputs.embedding for result in engine.embed(TEXTS)] == vectors(tmp_path, TEXTS).tolist()


@pytest.mark.thorough
def test_slices_transcribe_as_one_device_does(tmp_path):
    tiny_whisper(tmp_path)
    found = []
    for slices in 1, 3:
        with serve(tmp_path, *test_speech.FLAGS, *test_speech.TIERS, "--tensor-parallel-size", slices) as server:
            replies = repr([test_speech.ask(server.client(), name) for name in test_speech.ORDERS])
            found.append(re.sub(r"system_fingerprint='[^']*'", "", replies))  # It covers the layout.
    assert found[0] == found[1]


@pytest.mark.thorough
def test_ranks_whose_memory_goes_with_them_load_their_shares_again(reference):
    arguments, bodies, calm = reference("drafted")
    with (
        serve(*arguments, *FLAGS, "--tensor-parallel-size", 2, env={PRIVATE_VARIABLE: "1"}) as server,
        under_load(server, calm, bodies) as load,
    ):
        server.rank(1).kill("executor")
        load.wait_for_events()


@pytest.mark.thorough
def test_replicas_of_several_ranks_roll_and_outlive_a_rank(reference):
    arguments, bodies, calm = reference("dense")
    with (
        serve(*arguments, *FLAGS, "--pipeline-parallel-size", 2, "--data-parallel-size", 2) as server,
        under_load(server.replica(0), calm, bodies),
    ):
        others = server.replica(0).rank(1).pids()
        server.replica(1).rank(1).kill("executor")
        assert server.replica(0).rank(1).pids() == others
        assert server.cli("roll").stdout == "The replicas are now 0, 2.\n"
