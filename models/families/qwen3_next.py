"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers."""

from typing import Literal

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.experts import Routing
from greenroom.kernels.operations.recurrent import HeadShape
from greenroom.models.cache import Cache
from greenroom.models.config import FULL, Count, Natural, SmallCount, listed_type
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, Projections, keys_and_values, qkv_widths
from greenroom.models.layers.experts import Experts, Mixture, Router
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Mixer, Residual, Shared
from greenroom.models.layers.recurrent import GatedDeltaNet, Silu, Site, ungroup
from greenroom.models.layers.standard import StandardConfig, standard_decoder, standard_mlp
from greenroom.models.rope import Proportion
from greenroom.models.weights import Weights


class Qwen35Config(StandardConfig, frozen=True, kw_only=True):
    may_rotate_in_part = True
    refused = ("use_sliding_window",)

    max_position_embeddings: Count = 32_768
    num_key_value_heads: Count | None = 4
    head_dim: SmallCount | None = 256
    partial_rotary_factor: Proportion | None = 0.25
    attention_bias: bool = False
    attn_output_gate: bool = True
    hidden_act: Silu = "silu"
    output_gate_type: Silu = "silu"
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_num_key_heads: SmallCount = 16
    linear_num_value_heads: SmallCount = 32
    linear_key_head_dim: SmallCount = 128
    linear_value_head_dim: SmallCount = 128

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return listed_type(self, self.layer_types, layer) == FULL

    def mlp(self, weights: Weights, layer: int, name: str) -> Residual:
        return standard_mlp(self, weights, name)


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 2
    intermediate_size: Count = 5632  # Of the layers without experts, which only Qwen3-Next's code has.
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: SmallCount = 256
    num_experts_per_tok: SmallCount = 8
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[Natural] | None = None

    def mlp(self, weights: Weights, layer: int, name: str) -> Residual:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return standard_mlp(self, weights, name)
        width, experts, activation = self.hidden_size, self.num_experts, self.hidden_act
        inner, shared_inner = self.moe_intermediate_size, self.shared_expert_intermediate_size
        routing = Routing(self.num_experts_per_tok, normalize=self.norm_topk_prob)
        return Mixture(
            Router(weights, f"{name}.gate", routing, width=width, experts=experts),
            Experts(weights, f"{name}.experts", experts=experts, width=width, inner=inner, activation=activation),
            GatedMlp(weights, f"{name}.shared_expert", width=width, inner=shared_inner, activation=activation),
            Linear(weights, {f"{name}.shared_expert_gate": 1}, width, least_bits=16),
        )


class Qwen3NextConfig(Qwen35MoeConfig, frozen=True, kw_only=True):
    num_experts: SmallCount = 512
    num_experts_per_tok: SmallCount = 10


class GatedAttention(Attention):
    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        queries, gate, keys, values = self.projections.qkv.each(ops, x)
        return ops.activate(gate, "sigmoid", self.mix(ops, queries, keys, values, shared))


def _attention(config: Qwen35Config, weights: Weights, cache: Cache, layer: int, name: str) -> GatedAttention:
    """q_proj holds each head's query and then its gate."""
    if not config.attn_output_gate:
        raise ModelError("config.json turns attn_output_gate off, which is not supported")
    (inner, kv_width, _), width, bias = qkv_widths(config, weights), config.hidden_size, config.attention_bias
    stacked = {f"{name}.q_proj": 2 * inner, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
    reorder = {f"{name}.q_proj": ungroup(config.num_attention_heads, [inner, inner])}
    widths = [inner, inner, kv_width, kv_width]
    projections = Projections(
        Linear(weights, stacked, width, bias=bias, least_bits=8, widths=widths, reorder=reorder),
        Linear(weights, {f"{name}.o_proj": width}, inner, bias=bias),
    )
    query_norm, key_norm = (
        RmsNorm(weights, f"{name}.{x}_norm", config.head_size, config.rms_norm_eps, zero_centered=True) for x in "qk"
    )
    kv = keys_and_values(config, cache, layer)
    return GatedAttention(projections, kv, config.rope(), query_norm=query_norm, key_norm=key_norm)


def build(config: Qwen35Config, weights: Weights, cache: Cache) -> Model:
    heads, groups = config.linear_num_value_heads, config.linear_num_key_heads
    shape = HeadShape(heads, groups, config.linear_key_head_dim, config.linear_value_head_dim)

    def mixer(layer: int, name: str) -> Mixer:
        if config.attends(layer):
            return _attention(config, weights, cache, layer, f"{name}.self_attn")
        site = Site(weights, cache, layer, f"{name}.linear_attn", config.hidden_size)
        taps, grouped = config.linear_conv_kernel_dim, isinstance(config, Qwen3NextConfig)
        return GatedDeltaNet(site, shape, taps=taps, epsilon=config.rms_norm_eps, grouped=grouped)

    def layers(layer: int, name: str) -> tuple[Mixer, Residual]:
        return mixer(layer, name), config.mlp(weights, layer, f"{name}.mlp")

    return standard_decoder(config, weights, layers, zero_centered=True)


QWEN3_NEXT = Family(("Qwen3NextForCausalLM",), Qwen3NextConfig, build)
QWEN3_5 = Family(("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"), Qwen35Config, build)
QWEN3_5_MOE = Family(("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"), Qwen35MoeConfig, build)
