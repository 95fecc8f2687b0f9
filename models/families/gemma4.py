"""Gemma 4's text model. Its full layers have larger heads, and its last layers may read the KV of earlier ones."""

from typing import Any, Literal, Self

import msgspec
from msgspec.structs import replace

from greenroom.models.cache import Cache, KeysAndValues
from greenroom.models.config import FULL, SLIDING, Count, Natural, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import keys_and_values
from greenroom.models.layers.gemma import GemmaConfig, gemma_decoder, sandwich
from greenroom.models.layers.gemma4 import BesideExperts, Gemma4Block, LayerInput, LayerInputs, SharingAttention
from greenroom.models.parts import Part
from greenroom.models.weights import Vector, Weights

_DEFAULT_ROPE: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


class Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: SmallCount | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    zero_centered = False

    vocab_size: Count = 262_144
    num_hidden_layers: SmallCount = 30
    sliding_window: Count | None = 512
    rope_scaling: None = None  # It wouldn't say which type of layer it is for.
    use_bidirectional_attention: Literal["vision"] | None = None  # Text is causal either way.
    per_layer_config: dict[str, Heads] | None = None  # The newer spelling of the next two.
    global_head_dim: SmallCount = 512
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Natural | None = 256
    vocab_size_per_layer_input: Natural = 262_144
    enable_moe_block: bool = False
    num_experts: SmallCount | None = None
    top_k_experts: SmallCount | None = None
    moe_intermediate_size: Count | None = None

    @property
    def period(self) -> int:
        return 6

    def layer_type(self, layer: int) -> str:
        return FULL if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def rope_options(self, layer_type: str) -> dict[str, Any]:
        return super().rope_options(layer_type) or _DEFAULT_ROPE[layer_type]

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def sharing_layers(self) -> int:
        """How many there are from the earliest whose KV a later one reads."""
        layers = range(self.num_hidden_layers)
        sources = {self.layer_type(layer): layer for layer in layers if not self.shares_kv(layer)}
        read = (sources.get(self.layer_type(layer), 0) for layer in layers if self.shares_kv(layer))
        return len(layers) - min(read, default=layers[-1])

    def of_layer(self, layer: int) -> Self:
        heads = Heads()
        if self.per_layer_config is not None:
            heads = {key.lstrip("0") or "0": x for key, x in self.per_layer_config.items()}.get(str(layer), heads)
        elif self.layer_type(layer) == FULL:
            heads = Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        return replace(
            self,
            head_dim=heads.head_dim or self.head_dim,
            num_key_value_heads=heads.num_key_value_heads or self.num_key_value_heads,
            intermediate_size=self.intermediate_size * (2 if self.use_double_wide_mlp and self.shares_kv(layer) else 1),
        )


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    max_position_embeddings: Count = 262_144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Natural | None = 0


def build(config: Gemma4Config, weights: Weights, cache: Cache) -> Model:
    latest_kv: dict[str, KeysAndValues] = {}  # By the type of layer.
    inputs = None
    if width := config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise ModelError("a vocab_size_per_layer_input below vocab_size is not supported")
        inputs = LayerInputs(config, weights, config.vocab_size_per_layer_input, width, lambda ops: decoder.embed(ops))

    def block(layer: int, name: str) -> Gemma4Block:
        own, layer_type, projected = config.of_layer(layer), config.layer_type(layer), "q"
        if not config.shares_kv(layer):
            latest_kv[layer_type] = keys_and_values(own, cache, layer)
            projected = "qk" if config.attention_k_eq_v and layer_type == FULL else "qkv"
        elif layer_type not in latest_kv:
            raise ModelError(f"num_kv_shared_layers leaves no {layer_type} layer for layer {layer} to share with")
        kv, rope = latest_kv[layer_type], own.rope(layer_type)
        body = sandwich(own, weights, name, SharingAttention(own, weights, f"{name}.self_attn", projected, kv, rope))
        if config.enable_moe_block:
            experts, top, inner = config.num_experts, config.top_k_experts, config.moe_intermediate_size
            if not (experts and top and inner):
                raise ModelError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
            dense = body.feed_forward
            body.feed_forward = BesideExperts(config, weights, name, dense, experts=experts, top=top, inner=inner)
        layer_input = LayerInput(config, weights, layer, name, inputs) if inputs else None
        return Gemma4Block(body, layer_input, Vector(weights, [Part(f"{name}.layer_scalar", (1,))]))

    decoder = gemma_decoder(config, weights, block, config.sharing_layers)
    decoder.baggage += [inputs.baggage] if inputs else []
    return decoder


GEMMA4 = Family(("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"), Gemma4Config, build)
UNIFIED = Family(("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"), Gemma4UnifiedConfig, build)
