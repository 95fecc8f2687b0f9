"""Mistral 7B, Nemo, Small and Large, and Ministral 8B: Llama with a sliding window."""

from greenroom.messages.model import AttentionKind
from greenroom.models.cache import Cache
from greenroom.models.config import SLIDING, Count, LayerTypes, listed_type, sliding
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.standard import StandardConfig, standard_decoder, standard_mlp
from greenroom.models.weights import Weights


class MistralConfig(StandardConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096
    layer_types: LayerTypes | None = None

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        slides = self.layer_types is None or listed_type(self, self.layer_types, layer) == SLIDING
        return sliding(self.sliding_window if slides else None)


def build(config: MistralConfig, weights: Weights, cache: Cache) -> Model:
    def layers(layer: int, name: str) -> tuple[Attention, GatedMlp]:
        projected = projections(config, weights, f"{name}.self_attn")
        attention = Attention(projected, keys_and_values(config, cache, layer), config.rope())
        return attention, standard_mlp(config, weights, f"{name}.mlp")

    return standard_decoder(config, weights, layers)


MISTRAL = Family(
    ("MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration"), MistralConfig, build
)
