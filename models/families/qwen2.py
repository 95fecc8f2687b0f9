"""Qwen 1.5, 2 and 2.5: Llama with biases on its queries, keys and values."""

from greenroom.messages.model import AttentionKind
from greenroom.models.cache import Cache
from greenroom.models.config import SLIDING, Count, LayerTypes, Natural, listed_type, sliding
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.standard import StandardConfig, standard_decoder, standard_mlp
from greenroom.models.weights import Weights


class Qwen2Config(StandardConfig, frozen=True, kw_only=True):
    refused = ("dual_chunk_attention_config",)

    max_position_embeddings: Count = 32_768
    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    sliding_window: Natural | None = 4096
    max_window_layers: Natural = 28  # Despite its name, how many layers come before the first with a window.
    layer_types: LayerTypes | None = None

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        listed = self.layer_types
        slides = layer >= self.max_window_layers if listed is None else listed_type(self, listed, layer) == SLIDING
        return sliding(self.sliding_window if slides and self.use_sliding_window else None)


def build(config: Qwen2Config, weights: Weights, cache: Cache) -> Model:
    def layers(layer: int, name: str) -> tuple[Attention, GatedMlp]:
        projected = projections(config, weights, f"{name}.self_attn", bias=True, output_bias=False)
        attention = Attention(projected, keys_and_values(config, cache, layer), config.rope())
        return attention, standard_mlp(config, weights, f"{name}.mlp")

    return standard_decoder(config, weights, layers)


QWEN2 = Family(("Qwen2ForCausalLM",), Qwen2Config, build)
