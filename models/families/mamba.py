"""Mamba and Mamba-2, which have no attention and no MLP."""

import math
from collections.abc import Callable
from typing import Literal

from greenroom.kernels.operations.recurrent import HeadShape
from greenroom.models.cache import Cache
from greenroom.models.config import Count, DecoderConfig, Positive, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.decoder import Decoder, MixerBlock
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Mixer
from greenroom.models.layers.recurrent import Mamba, Mamba2, Silu, Site
from greenroom.models.weights import Weights


class BackboneConfig(DecoderConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 262_144  # The models have no limit, and a longer context takes no more memory.
    expand: SmallCount = 2
    conv_kernel: Count = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    hidden_act: Silu = "silu"
    layer_norm_epsilon: Positive = 1e-5
    rms_norm: bool = True


class MambaConfig(BackboneConfig, frozen=True, kw_only=True):
    tie_word_embeddings: bool = True
    state_size: SmallCount = 16
    intermediate_size: Count | None = None
    time_step_rank: Count | Literal["auto"] = "auto"


class Mamba2Config(BackboneConfig, frozen=True, kw_only=True):
    """`norm_before_gate` is ignored, as in transformers: Codestral Mamba sets it, and yet gates first."""

    state_size: SmallCount = 128
    num_heads: SmallCount = 128
    head_dim: SmallCount = 64
    n_groups: SmallCount = 8
    time_step_limit: tuple[float, float] = (0.0, math.inf)


def _backbone(config: BackboneConfig, weights: Weights, cache: Cache, mixer: Callable[[Site], Mixer]) -> Model:
    if not config.rms_norm:
        raise ModelError("config.json turns rms_norm off, which is not supported")

    def norm(name: str) -> RmsNorm:
        return RmsNorm(weights, name, config.hidden_size, config.layer_norm_epsilon)

    def block(layer: int) -> MixerBlock:
        name = f"backbone.layers.{layer}"
        return MixerBlock(norm(f"{name}.norm"), mixer(Site(weights, cache, layer, f"{name}.mixer", config.hidden_size)))

    return Decoder(config, weights, block, norm("backbone.norm_f"), embedding="backbone.embeddings")


def build_mamba(config: MambaConfig, weights: Weights, cache: Cache) -> Model:
    def mixer(site: Site) -> Mamba:
        return Mamba(
            site,
            inner=config.intermediate_size or config.expand * config.hidden_size,
            key_dim=config.state_size,
            step_rank=config.time_step_rank,
            taps=config.conv_kernel,
            bias=config.use_bias,
            convolution_bias=config.use_conv_bias,
        )

    return _backbone(config, weights, cache, mixer)


def build_mamba2(config: Mamba2Config, weights: Weights, cache: Cache) -> Model:
    shape = HeadShape(config.num_heads, config.n_groups, config.state_size, config.head_dim)
    if shape.value_width != config.expand * config.hidden_size:
        raise ModelError("config.json's num_heads times head_dim is not its expand times hidden_size")
    if not 0 <= config.time_step_limit[0] <= config.time_step_limit[1]:
        raise ModelError(f"config.json's time_step_limit {config.time_step_limit} is no range of steps")

    def mixer(site: Site) -> Mamba2:
        return Mamba2(
            site,
            shape,
            taps=config.conv_kernel,
            bias=config.use_bias,
            convolution_bias=config.use_conv_bias,
            step_range=config.time_step_limit,
            epsilon=config.layer_norm_epsilon,
        )

    return _backbone(config, weights, cache, mixer)


MAMBA = Family(("MambaForCausalLM",), MambaConfig, build_mamba)
MAMBA2 = Family(("Mamba2ForCausalLM",), Mamba2Config, build_mamba2)
