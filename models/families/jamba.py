"""Jamba: Mamba layers, a few of attention with no positions, and experts in some of the MLPs."""

from typing import Literal

from greenroom.kernels.operations.experts import Routing
from greenroom.models.cache import Cache
from greenroom.models.config import AttentionConfig, Count, Natural, Positive, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.decoder import Block, Decoder
from greenroom.models.layers.experts import Experts, Mixture, Router
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Mixer, Residual
from greenroom.models.layers.recurrent import Mamba, Silu, Site
from greenroom.models.weights import Weights


class JambaConfig(AttentionConfig, frozen=True, kw_only=True):
    refused = ("sliding_window",)

    max_position_embeddings: Count = 262_144
    num_key_value_heads: Count | None = 8
    intermediate_size: Count
    hidden_act: Silu = "silu"
    rms_norm_eps: Positive = 1e-6
    attn_layer_period: Count = 8
    attn_layer_offset: Natural = 4
    expert_layer_period: Count = 2
    expert_layer_offset: Natural = 1
    num_experts: SmallCount = 16
    num_experts_per_tok: SmallCount = 2
    mamba_d_state: SmallCount = 16
    mamba_d_conv: Count = 4
    mamba_expand: SmallCount = 2
    mamba_dt_rank: Count | Literal["auto"] = "auto"
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False


def build(config: JambaConfig, weights: Weights, cache: Cache) -> Model:
    width, inner, experts = config.hidden_size, config.intermediate_size, config.num_experts
    if config.attn_layer_offset >= config.attn_layer_period or config.expert_layer_offset >= config.expert_layer_period:
        raise ModelError("config.json's attn_layer_offset and expert_layer_offset must each be less than their period")

    def mixer(layer: int, name: str) -> Mixer:
        if layer % config.attn_layer_period == config.attn_layer_offset:
            return Attention(
                projections(config, weights, f"{name}.self_attn"), keys_and_values(config, cache, layer), None
            )
        return Mamba(
            Site(weights, cache, layer, f"{name}.mamba", width),
            inner=config.mamba_expand * width,
            key_dim=config.mamba_d_state,
            step_rank=config.mamba_dt_rank,
            taps=config.mamba_d_conv,
            bias=config.mamba_proj_bias,
            convolution_bias=config.mamba_conv_bias,
            epsilon=config.rms_norm_eps,
        )

    def mlp(layer: int, name: str) -> Residual:
        if experts == 1 or layer % config.expert_layer_period != config.expert_layer_offset:
            return GatedMlp(weights, name, width=width, inner=inner, activation=config.hidden_act)
        routing = Routing(config.num_experts_per_tok, normalize=False)
        return Mixture(
            Router(weights, f"{name}.router", routing, width=width, experts=experts),
            Experts(
                weights, f"{name}.experts", experts=experts, width=width, inner=inner, activation=config.hidden_act
            ),
        )

    def norm(name: str) -> RmsNorm:
        return RmsNorm(weights, name, width, config.rms_norm_eps)

    def block(layer: int) -> Block:
        name = f"model.layers.{layer}"
        return Block(
            norm(f"{name}.input_layernorm"),
            mixer(layer, name),
            norm(f"{name}.pre_ff_layernorm"),
            mlp(layer, f"{name}.feed_forward"),
        )

    return Decoder(config, weights, block, norm("model.final_layernorm"))


JAMBA = Family(("JambaForCausalLM",), JambaConfig, build)
