"""--load-format dummy, with a quantization_config."""

import json

import pytest

from greenroom.kernels.operations.codes import Coding
from greenroom.messages.sampling import Sampling
from greenroom.models.loading import Checkpoint
from greenroom.models.runner import Chunk
from greenroom.models.same_bits import gives_same_bits
from tests.checkpoints import TINY_CONFIG
from tests.models.arena import Arena
from tests.models.families.cases import first_cases

ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": True}
SKIPPED = "model.layers.1.mlp.up_proj"


def config_only(folder, options, config=TINY_CONFIG):
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": options}))
    return folder


@pytest.mark.parametrize(
    ("options", "coding"),
    [
        (ACT_ORDER | {"dynamic": {r"-:.*\.1\.mlp\.up": {}}}, Coding("uint4", 16, "float16", True, True)),
        (
            {"quant_method": "awq", "group_size": 32, "modules_to_not_convert": ["1.mlp.up_proj"]},
            Coding("uint4", 32, "float16", True),
        ),
        (
            {"quant_method": "auto-round", "bits": 8, "extra_config": {SKIPPED: {"bits": 16}}},
            Coding("uint8", 78, "float16", False),
        ),
        ({"quant_method": "fp8", "ignored_layers": [SKIPPED]}, Coding("e4m3", 78, "float32", False)),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.1.*"]}, Coding("e2m1", 16, "e4m3", False)),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"x": {"weights": {"num_bits": 4, "type": "float", "group_size": 32}}},
                "ignore": [f"re:{SKIPPED}"],
            },
            Coding("e2m1", 32, "e8m0", False),
        ),
    ],
)
def test_the_config_decides_the_codes_and_the_answer_depends_on_the_prompt(tmp_path, options, coding):
    folder = config_only(tmp_path, options)
    codings = Checkpoint(folder, "auto", dummy=True).weights.codings
    assert codings["model.layers.0.mlp.up_proj.weight"].format == coding
    assert not codings.keys() & {f"{SKIPPED}.weight", "lm_head.weight", "model.embed_tokens.weight"}
    with Arena(folder, dummy=True) as arena:
        chunks = [Chunk([first, 7, 7], 0, [[first]], Sampling(temperature=0, top_logprobs=0)) for first in range(8)]
        logprobs = {pick.logprobs.chosen for pick in arena.runner().run(chunks)}
    assert len(logprobs) == 8
    assert all(-6 < logprob < -1 for logprob in logprobs)  # Neither flat nor certain.


@pytest.mark.parametrize("case", first_cases())
def test_every_family_runs_on_codes_and_passes_the_start_up_check_of_its_bits(tmp_path, case):
    folder = config_only(tmp_path, ACT_ORDER, {"architectures": [case.architecture]} | case.options)
    with Arena(folder, dummy=True) as arena:
        assert gives_same_bits(arena.runner(max_model_len=60, max_step_tokens=32), 4)
