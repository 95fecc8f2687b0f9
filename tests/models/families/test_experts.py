"""What the shared suite doesn't ask of mixtures of experts."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.models import registry
from greenroom.models.errors import ModelError
from greenroom.models.parts import STRIP_COLUMNS, transposed
from greenroom.models.weights import Matrix
from tests.models.families.test_against_transformers import LONG, scores_of
from tests.models.families.tiny import gpt_oss, llama4, mixtral, qwen3_moe


def build(case, quantization=None, **changes):
    config = {"architectures": [case.architecture]} | case.options | changes
    return registry.build(json.dumps(config).encode(), "bfloat16", quantization)


def test_experts_are_quantized_and_routers_are_not():
    weights = build(qwen3_moe.CASES[0], "int4").weights
    weights.memory = torch.empty(weights.size_bytes, dtype=torch.uint8)
    formats = {weight.parts[0].name: weight.packed.format for weight in weights.declared if isinstance(weight, Matrix)}
    assert formats["model.layers.0.mlp.gate.weight"] == "bfloat16"
    assert formats["model.layers.0.mlp.experts.gate_up_proj"] == "int4"


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        (mixtral, {"num_experts_per_tok": 6}, "can't choose 6 of 5 experts"),
        (mixtral, {"num_local_experts": 0}, "from 1 to 1024 experts, not 0"),
        (qwen3_moe, {"num_experts": 2**30}, "from 1 to 1024 experts"),
        (qwen3_moe, {"hidden_act": "mish"}, "the activation 'mish' is not supported"),
        (gpt_oss, {"hidden_act": "gelu"}, "hidden_act"),
        (gpt_oss, {"swiglu_limit": 0}, "swiglu_limit"),
        (llama4, {"no_rope_layers": [1]}, "no_rope_layers is too short for 2 layers"),
        (llama4, {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(family, changes, complaint):
    with pytest.raises(ModelError, match=re.escape(complaint)):
        build(family.CASES[0], **changes)


def test_llama4_loads_with_its_first_spelling_of_tuning_and_a_tensor_for_each_expert(save, tmp_path):
    original = save(llama4.CASES[0]).folder
    folder = shutil.copytree(original, tmp_path / "model")
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(original / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"attn_temperature_tuning": 4}))
    name = "model.layers.1.feed_forward.experts"
    gates, ups = tensors.pop(f"{name}.gate_up_proj").chunk(2, -1)
    for projection, matrices in ("gate", gates), ("up", ups), ("down", tensors.pop(f"{name}.down_proj")):
        tensors |= {f"{name}.{i}.{projection}_proj.weight": matrix.T.contiguous() for i, matrix in enumerate(matrices)}
    save_file(tensors, folder / "model.safetensors")
    assert all(map(torch.equal, *(scores_of(each, "float32", LONG)[0] for each in (original, folder))))


def test_a_matrix_of_several_strips_is_transposed():
    matrix = torch.randn(3, 2 * STRIP_COLUMNS + 1)
    assert torch.equal(transposed(matrix), matrix.T)
