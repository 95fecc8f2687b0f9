"""Qwen3's dense models, which norm each head's queries and keys."""

from greenroom.models.cache import Cache
from greenroom.models.config import SmallCount
from greenroom.models.families.qwen2 import Qwen2Config
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, Rotation, keys_and_values, projections
from greenroom.models.layers.decoder import Decoder
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.standard import StandardConfig, standard_decoder, standard_mlp
from greenroom.models.weights import Weights


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: SmallCount | None = 128
    attention_bias: bool = False


def qwen3_attention(
    config: StandardConfig, weights: Weights, cache: Cache, layer: int, name: str, rope: Rotation, *, bias: bool
) -> Attention:
    return Attention(
        projections(config, weights, f"{name}.self_attn", bias=bias),
        keys_and_values(config, cache, layer),
        rope,
        query_norm=RmsNorm(weights, f"{name}.self_attn.q_norm", config.head_size, config.rms_norm_eps),
        key_norm=RmsNorm(weights, f"{name}.self_attn.k_norm", config.head_size, config.rms_norm_eps),
    )


def qwen3_decoder(config: Qwen3Config, weights: Weights, cache: Cache, rope: Rotation) -> Decoder:
    def layers(layer: int, name: str) -> tuple[Attention, GatedMlp]:
        attention = qwen3_attention(config, weights, cache, layer, name, rope, bias=config.attention_bias)
        return attention, standard_mlp(config, weights, f"{name}.mlp")

    return standard_decoder(config, weights, layers)


def build(config: Qwen3Config, weights: Weights, cache: Cache) -> Model:
    return qwen3_decoder(config, weights, cache, config.rope())


QWEN3 = Family(("Qwen3ForCausalLM",), Qwen3Config, build)
