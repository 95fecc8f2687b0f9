"""Qwen3's mixtures of experts, such as 30B-A3B, 235B-A22B and Qwen3-Coder."""

from greenroom.kernels.operations.experts import Routing
from greenroom.messages.model import AttentionKind
from greenroom.models.cache import Cache
from greenroom.models.config import Count, Natural, SmallCount, sliding
from greenroom.models.families.qwen3 import qwen3_attention
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention
from greenroom.models.layers.experts import Experts, Mixture, MixtureConfig, Router
from greenroom.models.layers.protocols import Residual
from greenroom.models.layers.standard import standard_decoder, standard_mlp
from greenroom.models.weights import Weights


class Qwen3MoeConfig(MixtureConfig, frozen=True, kw_only=True):
    refused = ("dual_chunk_attention_config",)

    max_position_embeddings: Count = 32_768
    num_key_value_heads: Count | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Natural | None = 4096
    num_local_experts: Natural = 128
    num_experts_per_tok: SmallCount = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = None

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        return sliding(self.sliding_window if self.use_sliding_window else None)

    def has_experts(self, layer: int) -> bool:
        due = (layer + 1) % self.decoder_sparse_step == 0
        return due and self.experts > 0 and layer not in (self.mlp_only_layers or ())


def mixture(config: Qwen3MoeConfig, weights: Weights, name: str) -> Mixture:
    width, inner, count = config.hidden_size, config.moe_intermediate_size, config.experts
    routing = Routing(config.num_experts_per_tok, normalize=config.norm_topk_prob)
    return Mixture(
        Router(weights, f"{name}.gate", routing, width=width, experts=count),
        Experts(weights, f"{name}.experts", experts=count, width=width, inner=inner, activation=config.hidden_act),
    )


def build(config: Qwen3MoeConfig, weights: Weights, cache: Cache) -> Model:
    def layers(layer: int, name: str) -> tuple[Attention, Residual]:
        attention = qwen3_attention(config, weights, cache, layer, name, config.rope(), bias=config.attention_bias)
        if config.has_experts(layer):
            return attention, mixture(config, weights, f"{name}.mlp")
        return attention, standard_mlp(config, weights, f"{name}.mlp")

    return standard_decoder(config, weights, layers)


QWEN3_MOE = Family(("Qwen3MoeForCausalLM",), Qwen3MoeConfig, build)
