"""The text of Llama 4 Scout and Maverick. Most layers attend within chunks, and the others have no RoPE."""

from typing import Annotated, Literal

import msgspec
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.experts import Routing
from greenroom.messages.model import AttentionKind
from greenroom.models.cache import Cache
from greenroom.models.config import Count, Natural, Positive, SmallCount, listed_type
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.experts import Experts, Mixture, MixtureConfig, Router, fused_transposed
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Residual
from greenroom.models.layers.standard import standard_decoder, standard_mlp
from greenroom.models.rope import Rope, Theta
from greenroom.models.weights import Weights


class Llama4Config(MixtureConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    head_dim: SmallCount | None = 128
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 500_000.0
    attention_bias: bool = False
    use_qk_norm: bool = True
    no_rope_layers: tuple[Literal[0, 1], ...] | None = None  # Despite its name, 1 is a layer with RoPE.
    no_rope_layer_interval: Count = 4
    attention_chunk_size: Count | None = 8192
    layer_types: tuple[Literal["full_attention", "chunked_attention"], ...] | None = None
    attn_temperature_tuning: bool | int = True  # The first checkpoints say 4 for true.
    floor_scale: Count = 8192
    attn_scale: Annotated[float, msgspec.Meta(ge=0, lt=1e38)] = 0.1
    num_local_experts: Natural = 16
    num_experts_per_tok: SmallCount = 1
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: Natural = 1
    intermediate_size_mlp: Count = 16_384

    def has_rope(self, layer: int) -> bool:
        if not self.no_rope_layers:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if layer >= len(self.no_rope_layers):
            raise ModelError(f"config.json's no_rope_layers is too short for {self.num_hidden_layers} layers")
        return bool(self.no_rope_layers[layer])

    def has_experts(self, layer: int) -> bool:
        step = self.interleave_moe_layer_step
        return step > 0 and (layer + 1) % step == 0 if self.moe_layers is None else layer in self.moe_layers

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        listed = self.layer_types
        local = self.has_rope(layer) if listed is None else listed_type(self, listed, layer) == "chunked_attention"
        return ("chunked", self.attention_chunk_size) if local and self.attention_chunk_size else ("full", 0)


def attention(config: Llama4Config, weights: Weights, cache: Cache, layer: int, name: str) -> Attention:
    def sharpen(ops: Operations, queries: Tensor) -> Tensor:
        return ops.scale_by_position(queries, config.floor_scale, config.attn_scale)

    projected = projections(config, weights, name, bias=config.attention_bias, interleaved=True)
    kv = keys_and_values(config, cache, layer)
    if not config.has_rope(layer):
        return Attention(projected, kv, None, query_norm=sharpen if config.attn_temperature_tuning else None)
    if not config.use_qk_norm:
        return Attention(projected, kv, config.rope())
    # transformers norms after the rotation. That comes to the same as before it, but undoes RoPE's scale.
    norm = RmsNorm(weights, None, config.head_size, config.rms_norm_eps)
    return Attention(projected, kv, Rope(config.rope().frequencies), query_norm=norm, key_norm=norm)


def feed_forward(config: Llama4Config, weights: Weights, layer: int, name: str) -> Residual:
    width, count, activation = config.hidden_size, config.experts, config.hidden_act
    if not config.has_experts(layer):
        return GatedMlp(weights, name, width=width, inner=config.intermediate_size_mlp, activation=activation)
    routing = Routing(config.num_experts_per_tok, "sigmoid", normalize=False)
    router = Router(weights, f"{name}.router", routing, width=width, experts=count)
    experts = Experts(
        weights,
        f"{name}.experts",
        experts=count,
        width=width,
        inner=config.intermediate_size,
        activation=activation,
        stored=fused_transposed,
        weighs_input=True,
    )
    return Mixture(router, experts, shared=standard_mlp(config, weights, f"{name}.shared_expert"))


def build(config: Llama4Config, weights: Weights, cache: Cache) -> Model:
    def layers(layer: int, name: str) -> tuple[Attention, Residual]:
        mixer = attention(config, weights, cache, layer, f"{name}.self_attn")
        return mixer, feed_forward(config, weights, layer, f"{name}.feed_forward")

    return standard_decoder(config, weights, layers)


LLAMA4 = Family(("Llama4ForCausalLM", "Llama4ForConditionalGeneration"), Llama4Config, build)
