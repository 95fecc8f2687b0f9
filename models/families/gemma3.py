"""Gemma 3's text model: five layers in six have a window, and a RoPE of their own."""

from typing import Any

from greenroom.models.cache import Cache
from greenroom.models.config import SLIDING, Count, Positive
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.gemma import GemmaConfig, SandwichBlock, gemma_decoder, gemma_norm, sandwich
from greenroom.models.rope import Theta
from greenroom.models.weights import Weights


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    refused = ("use_bidirectional_attention", "attn_logit_softcapping")

    vocab_size: Count = 262_208
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    rope_parameters: dict[str, dict[str, Any] | None] | None = None
    rope_theta: Theta = 1_000_000.0
    rope_local_base_freq: Theta = 10_000.0

    @property
    def period(self) -> int:
        return self.sliding_window_pattern

    def rope_options(self, layer_type: str) -> dict[str, Any]:
        """In older configs, rope_theta and rope_scaling are for the full layers alone."""
        options = (self.rope_parameters or {}).get(layer_type) or {}
        if layer_type == SLIDING:
            return {"rope_theta": self.rope_local_base_freq} | options
        return options | (self.rope_scaling or {})


def build(config: Gemma3Config, weights: Weights, cache: Cache) -> Model:
    def block(layer: int, name: str) -> SandwichBlock:
        attention = Attention(
            projections(config, weights, f"{name}.self_attn", bias=config.attention_bias),
            keys_and_values(config, cache, layer),
            config.rope(config.layer_type(layer)),
            scale=config.query_pre_attn_scalar**-0.5,
            query_norm=gemma_norm(config, weights, f"{name}.self_attn.q_norm", config.head_size),
            key_norm=gemma_norm(config, weights, f"{name}.self_attn.k_norm", config.head_size),
        )
        return sandwich(config, weights, name, attention)

    return gemma_decoder(config, weights, block)


GEMMA3 = Family(("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"), Gemma3Config, build)
