"""Mixtral 8x7B and 8x22B: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from greenroom.kernels.operations.experts import Routing
from greenroom.messages.model import AttentionKind
from greenroom.models.cache import Cache
from greenroom.models.config import Count, Natural, Positive, SmallCount, sliding
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.experts import ExpertParts, Experts, Mixture, MixtureConfig, Router, Sizes, apart, fused
from greenroom.models.layers.standard import standard_decoder
from greenroom.models.rope import Theta
from greenroom.models.weights import Weights


class MixtralConfig(MixtureConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 1e6
    sliding_window: Count | None = None
    num_local_experts: Natural = 8
    num_experts_per_tok: SmallCount = 2

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        return sliding(self.sliding_window)


def stored(layer: str, sizes: Sizes, expert: int) -> ExpertParts:
    """As transformers holds them, as they were published, or as llm-compressor or GPTQModel saves them."""
    old, new = f"{layer}.block_sparse_moe.experts.{expert}", f"{layer}.mlp.experts.{expert}"
    spellings = zip(apart(old, sizes, ("w1", "w3", "w2")), apart(old, sizes), apart(new, sizes), strict=True)
    own = [replace(first, otherwise=(replace(second, otherwise=(third,)),)) for first, second, third in spellings]
    return fused(f"{layer}.mlp.experts", sizes, expert, otherwise=own)


def build(config: MixtralConfig, weights: Weights, cache: Cache) -> Model:
    width, inner, count = config.hidden_size, config.intermediate_size, config.experts
    routing, activation = Routing(config.num_experts_per_tok), config.hidden_act

    def layers(layer: int, name: str) -> tuple[Attention, Mixture]:
        projected = projections(config, weights, f"{name}.self_attn")
        attention = Attention(projected, keys_and_values(config, cache, layer), config.rope())
        published = f"{name}.block_sparse_moe.gate"
        return attention, Mixture(
            Router(weights, f"{name}.mlp.gate", routing, width=width, experts=count, also_named=published),
            Experts(weights, name, experts=count, width=width, inner=inner, activation=activation, stored=stored),
        )

    return standard_decoder(config, weights, layers)


MIXTRAL = Family(("MixtralForCausalLM",), MixtralConfig, build)
