"""Llama's layout, whose config fields and tensor names most families keep."""

from collections.abc import Callable
from functools import partial

from greenroom.models.config import Count, Positive
from greenroom.models.layers.decoder import Block, Decoder
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Mixer, Residual
from greenroom.models.rope import RopeConfig
from greenroom.models.weights import Weights

# Builds a block's mixer and MLP, from its number and the prefix of its tensors' names.
Layers = Callable[[int, str], tuple[Mixer, Residual]]


class StandardConfig(RopeConfig, frozen=True, kw_only=True):
    intermediate_size: Count
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6


def standard_mlp(
    config: StandardConfig, weights: Weights, name: str, *, bias: bool = False, fused: bool = False
) -> GatedMlp:
    width, inner = config.hidden_size, config.intermediate_size
    return GatedMlp(weights, name, width=width, inner=inner, activation=config.hidden_act, bias=bias, fused=fused)


def standard_norm(config: StandardConfig, weights: Weights, name: str, *, zero_centered: bool = False) -> RmsNorm:
    return RmsNorm(weights, name, config.hidden_size, config.rms_norm_eps, zero_centered=zero_centered)


def standard_block(norm: Callable[[str], RmsNorm], name: str, mixer: Mixer, mlp: Residual) -> Block:
    return Block(norm(f"{name}.input_layernorm"), mixer, norm(f"{name}.post_attention_layernorm"), mlp)


def standard_decoder(
    config: StandardConfig, weights: Weights, layers: Layers, *, prefix: str = "model", zero_centered: bool = False
) -> Decoder:
    norm = partial(standard_norm, config, weights, zero_centered=zero_centered)

    def block(layer: int) -> Block:
        name = f"{prefix}.layers.{layer}"
        return standard_block(norm, name, *layers(layer, name))

    return Decoder(config, weights, block, norm(f"{prefix}.norm"), embedding=f"{prefix}.embed_tokens")
