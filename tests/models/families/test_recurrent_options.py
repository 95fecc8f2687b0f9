"""The configs of recurrent models: how they spell infinity, and what is refused."""

import json

import pytest

from greenroom.models import registry
from greenroom.models.errors import ModelError
from greenroom.models.generation import load_generation_defaults
from tests.models.families.tiny import jamba, mamba, mamba2, qwen3_next


def config_of(family, **changes):
    case = family.CASES[0]
    return json.dumps({"architectures": [case.architecture]} | case.options | changes).encode()


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        (mamba, {"hidden_act": "gelu"}, "'gelu' - at `\\$.hidden_act`"),
        (mamba, {"rms_norm": False}, "turns rms_norm off"),
        (mamba, {"conv_kernel": 1}, "convolution kernel of 1 is not supported"),
        (mamba, {"layer_norm_epsilon": float("inf")}, "layer_norm_epsilon"),
        (mamba2, {"n_groups": 4}, "6 recurrent heads can't share 4 groups"),
        (mamba2, {"head_dim": 25}, "num_heads times head_dim"),
        (mamba2, {"time_step_limit": [0, float("nan")]}, "time_step_limit"),
        (mamba2, {"time_step_limit": [0, {"__float__": "many"}]}, "config.json is not valid"),
        (jamba, {"attn_layer_offset": 3}, "attn_layer_offset"),
        (qwen3_next, {"attn_output_gate": False}, "turns attn_output_gate off"),
        (qwen3_next, {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (qwen3_next, {"layer_types": ["sliding_attention"] * 3}, "'sliding_attention' - at `\\$.layer_types"),
        (qwen3_next, {"linear_num_key_heads": 4}, "6 recurrent heads can't share 4 groups"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, complaint):
    with pytest.raises(ModelError, match=complaint):
        registry.build(config_of(family, **changes), "float32", None)


def test_generation_defaults_are_read_from_a_config_that_holds_infinity(tmp_path):
    config = config_of(mamba2, eos_token_id=2)
    assert b"Infinity" in config
    (tmp_path / "config.json").write_bytes(config)
    assert load_generation_defaults(tmp_path).eos_ids == (2,)
