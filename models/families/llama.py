"""Llama 1 to 3, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from greenroom.models.cache import Cache
from greenroom.models.family import Family
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.decoder import Decoder
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.standard import StandardConfig, standard_decoder, standard_mlp
from greenroom.models.weights import Weights


class LlamaConfig(StandardConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


def llama_decoder(config: LlamaConfig, weights: Weights, cache: Cache, prefix: str = "model") -> Decoder:
    def layers(layer: int, name: str) -> tuple[Attention, GatedMlp]:
        projected = projections(config, weights, f"{name}.self_attn", bias=config.attention_bias)
        attention = Attention(projected, keys_and_values(config, cache, layer), config.rope())
        return attention, standard_mlp(config, weights, f"{name}.mlp", bias=config.mlp_bias)

    return standard_decoder(config, weights, layers, prefix=prefix)


LLAMA = Family(("LlamaForCausalLM",), LlamaConfig, llama_decoder)
