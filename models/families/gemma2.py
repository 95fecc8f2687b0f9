"""Gemma 2: every other layer has a window, and both scores and logits are soft-capped."""

from greenroom.models.cache import Cache
from greenroom.models.config import Count, Positive
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.gemma import GemmaConfig, SandwichBlock, gemma_decoder, sandwich
from greenroom.models.weights import Weights


class Gemma2Config(GemmaConfig, frozen=True, kw_only=True):
    refused = ("use_bidirectional_attention",)

    vocab_size: Count = 256_000
    max_position_embeddings: Count = 8192
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    @property
    def period(self) -> int:
        return 2


def build(config: Gemma2Config, weights: Weights, cache: Cache) -> Model:
    def block(layer: int, name: str) -> SandwichBlock:
        attention = Attention(
            projections(config, weights, f"{name}.self_attn", bias=config.attention_bias),
            keys_and_values(config, cache, layer),
            config.rope(),
            scale=config.query_pre_attn_scalar**-0.5,
            softcap=config.attn_logit_softcapping,
        )
        return sandwich(config, weights, name, attention)

    return gemma_decoder(config, weights, block)


GEMMA2 = Family(("Gemma2ForCausalLM",), Gemma2Config, build)
