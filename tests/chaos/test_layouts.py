"""Each kind of model in real ranks: the answers of one device, through the death of every rank.

One case runs by default, and all of them with GREENROOM_ALL_LAYOUTS=1.
"""

import json
import os
from functools import cache
from signal import SIGKILL, SIGSEGV, SIGSTOP

import pytest

from tests.chaos import test_images
from tests.chaos.workload import BODIES, FLAGS, answers, calm_answers, under_load
from tests.checkpoints import tiny_checkpoint
from tests.loras import adapter_flags
from tests.models.families.saved import Saved
from tests.models.families.tiny import mixtral, qwen3_5
from tests.servers import ONE_THREAD, serve
from tests.vision import tiny_gemma3

needs_the_switch = pytest.mark.skipif(not os.getenv("GREENROOM_ALL_LAYOUTS"), reason="set GREENROOM_ALL_LAYOUTS=1")

PLAIN = {name: body for name, body in BODIES.items() if "model" not in body}
SOME = {name: BODIES[name] for name in ("shared prefix, first", "several choices", "grammar", "prompt logprobs")}


def dense(folder, *flags):
    return (model := tiny_checkpoint(folder / "model"), *adapter_flags(folder, model), *flags), BODIES


def drafted(folder):
    return dense(folder, "--speculative-config", json.dumps({"model": str(folder / "model")}))


MODELS = {
    "dense": dense,
    "drafted": drafted,
    "quantized": lambda folder: dense(folder, "--quantization", "int8", "--kv-cache-dtype", "fp8"),
    "experts": lambda folder: ((Saved(mixtral.CASES[0], folder).folder,), PLAIN),
    "hybrid with experts": lambda folder: ((Saved(qwen3_5.CASES[3], folder).folder,), SOME),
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
            pytest.param(*case, marks=needs_the_switch)
            for case in [
                ("dense", 2, 1, False),
                ("dense", 1, 2, False),
                ("drafted", 2, 2, False),
                ("quantized", 2, 1, False),
                ("experts", 2, 1, False),
                ("experts", 2, 2, True),
                ("hybrid with experts", 1, 2, False),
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
