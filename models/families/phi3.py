"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, LongRoPE and partial rotation."""

from typing import Any

from greenroom.messages.model import AttentionKind
from greenroom.models.cache import Cache
from greenroom.models.config import Count, Positive, sliding
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, Projections, keys_and_values, qkv_widths
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.standard import StandardConfig, standard_decoder, standard_mlp
from greenroom.models.weights import Weights


class Phi3Config(StandardConfig, frozen=True, kw_only=True):
    refused = ("attention_bias", "mlp_bias", "lm_head_bias")
    may_rotate_in_part = True

    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        return sliding(self.sliding_window)

    def rope_options(self, layer_type: str) -> dict[str, Any]:
        """The first checkpoints had two other names for LongRoPE."""
        options = super().rope_options(layer_type)
        renamed = options.get("rope_type", options.get("type")) in ("su", "yarn")
        return options | {"rope_type": "longrope"} if renamed else options


def build(config: Phi3Config, weights: Weights, cache: Cache) -> Model:
    width, widths = config.hidden_size, qkv_widths(config, weights)

    def layers(layer: int, name: str) -> tuple[Attention, GatedMlp]:
        qkv = Linear(weights, {f"{name}.self_attn.qkv_proj": sum(widths)}, width, least_bits=8, widths=widths)
        output = Linear(weights, {f"{name}.self_attn.o_proj": width}, widths[0])
        attention = Attention(Projections(qkv, output), keys_and_values(config, cache, layer), config.rope())
        return attention, standard_mlp(config, weights, f"{name}.mlp", fused=True)

    return standard_decoder(config, weights, layers)


PHI3 = Family(("Phi3ForCausalLM",), Phi3Config, build)
