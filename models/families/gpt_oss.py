"""gpt-oss, unquantized: attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from typing import Any, Literal

import torch
from torch import Tensor

from greenroom.kernels.operations.experts import ClampedSwiglu, Routing
from greenroom.messages.model import AttentionKind
from greenroom.models.cache import Cache
from greenroom.models.config import SLIDING, Count, LayerTypes, Natural, Positive, SmallCount, listed_type, sliding
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.experts import ExpertParts, Experts, Mixture, MixtureConfig, Router, Sizes, apart
from greenroom.models.layers.standard import standard_decoder
from greenroom.models.parts import Layout, Part, transposed
from greenroom.models.rope import Theta
from greenroom.models.weights import Vector, Weights

DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(MixtureConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    head_dim: SmallCount | None = 64
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 150_000.0
    attention_bias: bool = True
    sliding_window: Count | None = 128
    layer_types: LayerTypes | None = None
    num_local_experts: Natural = 128
    num_experts_per_tok: SmallCount = 4
    hidden_act: Literal["silu"] = "silu"
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        listed = self.layer_types
        slides = layer % 2 == 0 if listed is None else listed_type(self, listed, layer) == SLIDING
        return sliding(self.sliding_window if slides else None)

    def rope_options(self, layer_type: str) -> dict[str, Any]:
        return super().rope_options(layer_type) or DEFAULT_ROPE


def gates_first(outputs: Tensor) -> Tensor:
    """The checkpoint alternates between the gate's outputs and the up projection's."""
    return torch.cat([outputs[::2], outputs[1::2]])


def stored(name: str, sizes: Sizes, expert: int) -> ExpertParts:
    """As they were published, or with a module for each projection, as llm-compressor saves them."""
    experts, width, inner = sizes
    own = apart(f"{name}.{expert}", sizes)
    own_biases = [Part(f"{part.name.removesuffix('weight')}bias", part.shape[:1]) for part in own]
    alternating = Layout(gates_first, transposed=True)
    return ExpertParts(
        Part(f"{name}.gate_up_proj", (experts, width, 2 * inner), expert, alternating, otherwise=(*own[:2],)),
        Part(f"{name}.down_proj", (experts, inner, width), expert, transposed, otherwise=(own[2],)),
        biases=(
            Part(f"{name}.gate_up_proj_bias", (experts, 2 * inner), expert, gates_first, otherwise=(*own_biases[:2],)),
            Part(f"{name}.down_proj_bias", (experts, width), expert, otherwise=(own_biases[2],)),
        ),
    )


def mixture(config: GptOssConfig, weights: Weights, name: str) -> Mixture:
    width, inner, count = config.hidden_size, config.intermediate_size, config.experts
    gate = ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit)
    return Mixture(
        Router(weights, f"{name}.router", Routing(config.num_experts_per_tok), width=width, experts=count, bias=True),
        Experts(weights, f"{name}.experts", experts=count, width=width, inner=inner, activation=gate, stored=stored),
    )


def build(config: GptOssConfig, weights: Weights, cache: Cache) -> Model:
    heads, _ = weights.share.heads(config.num_attention_heads, config.kv_heads)

    def layers(layer: int, name: str) -> tuple[Attention, Mixture]:
        attention = Attention(
            projections(config, weights, f"{name}.self_attn", bias=config.attention_bias),
            keys_and_values(config, cache, layer),
            config.rope(),
            sinks=Vector(weights, [Part(f"{name}.self_attn.sinks", (heads,))], cut=heads),
        )
        return attention, mixture(config, weights, f"{name}.mlp")

    return standard_decoder(config, weights, layers)


GPT_OSS = Family(("GptOssForCausalLM",), GptOssConfig, build)
