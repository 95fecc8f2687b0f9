"""RoPE's frequencies and scale against transformers'."""

import json
from copy import deepcopy

import pytest
import torch

from greenroom.models.config import parse_decoder_config
from greenroom.models.errors import ModelError
from greenroom.models.rope import RopeConfig

SIZES = {"vocab_size": 8, "hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
LONG = SIZES | {"max_position_embeddings": 131_072}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 4096,
    "short_factor": [1 + i / 50 for i in range(32)],
    "long_factor": [1.0 + 2 * i for i in range(32)],
}
SCALINGS = {
    "linear": {"type": "linear", "factor": 8},
    "dynamic": {"type": "dynamic", "factor": 2.0},
    "llama3": LLAMA3 | {"high_freq_factor": 4.0},
    "llama3 with no band between": LLAMA3 | {"high_freq_factor": 1.0},
    "yarn": YARN,
    "yarn with its factor implied": YARN | {"factor": None},
    "yarn with no original length": {"rope_type": "yarn", "factor": 1.0},
    "yarn as in gpt-oss": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "yarn as in DeepSeek": YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707},
    "yarn with unlike mscales": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    "yarn with one mscale": YARN | {"mscale": 0.5},
    "yarn with equal betas": YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "truncate": False},
    "yarn with its own scale": YARN | {"attention_factor": 1.5, "beta_fast": 8, "beta_slow": 2},
    "partial yarn": YARN | {"partial_rotary_factor": 0.25},
    "longrope": LONGROPE,
    "longrope with a factor": LONGROPE | {"factor": 4.0},
    "longrope with its own scale": LONGROPE | {"attention_factor": 1.5},
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
}


class PartlyRotary(RopeConfig, frozen=True, kw_only=True):
    may_rotate_in_part = True


def parse(options):
    return parse_decoder_config(json.dumps(options).encode(), PartlyRotary)


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_each_scaling_matches_in_both_spellings(scaling):
    from transformers import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = scaling | {"rope_theta": 150_000.0}
    theirs = PreTrainedConfig(**LONG)
    theirs.rope_parameters = deepcopy(parameters)
    compute = ROPE_INIT_FUNCTIONS[scaling.get("rope_type") or scaling["type"]]
    rope = parse(LONG | {"rope_parameters": parameters}).rope()
    for regime, tokens in (0, 4096), (-1, 131_072):
        frequencies, scale = compute(theirs, seq_len=tokens)
        torch.testing.assert_close(torch.tensor(rope.frequencies[regime]), frequencies, rtol=1e-6, atol=0)
        assert rope.scale == pytest.approx(scale, rel=1e-12)
    assert parse(LONG | {"rope_theta": 150_000, "rope_scaling": scaling}).rope() == rope
    unscaled = {"rope_type": "default", "rope_theta": 150_000}
    assert parse(LONG | {"rope_parameters": unscaled, "rope_scaling": scaling}).rope() == rope


@pytest.mark.parametrize(
    ("scaling", "context_tokens", "short_rope_tokens"),
    [(YARN, 131_072, None), (LONGROPE, 32_768, 4096), (SCALINGS["dynamic"], 32_768, None)],
)
def test_the_context_follows_the_scaling(scaling, context_tokens, short_rope_tokens):
    config = parse(SIZES | {"max_position_embeddings": 32_768, "rope_scaling": scaling})
    assert (config.context_tokens, config.short_rope_tokens) == (context_tokens, short_rope_tokens)


def test_multimodal_sections_mean_nothing_for_text():
    sections = {"rope_type": "default", "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    assert parse(LONG | {"rope_parameters": sections}).rope() == parse(LONG).rope()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "unknown field `llama_4_scaling_beta`"),
        ({"rope_scaling": YARN | {"factor": 0}}, "factor"),
        ({"rope_scaling": YARN | {"beta_fast": -1}}, "beta_fast"),
        ({"rope_scaling": YARN | {"rope_type": ["yarn"]}}, "rope_type"),
        ({"rope_scaling": {"factor": 8.0}}, "no rope_type that uses them"),
        ({"rope_scaling": LLAMA3}, "lacks high_freq_factor"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1.0]}}, "must each hold 32 numbers"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 9.0}}}, "sliding_attention"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"partial_rotary_factor": 0.02}, "even head_dim, times any partial_rotary_factor"),
    ],
)
def test_bad_parameters_are_named(options, complaint):
    with pytest.raises(ModelError, match=complaint):
        parse(LONG | options).rope()
