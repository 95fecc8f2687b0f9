"""Gemma 4's text model. Its full layers have larger heads, and its last layers may read the KV of earlier ones."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec
from msgspec.structs import replace
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.cache import Cache, KeysAndValues
from greenroom.models.config import FULL, SLIDING, Count, Natural, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import keys_and_values, qkv_widths
from greenroom.models.layers.gemma import GemmaConfig, SandwichBlock, gemma_decoder, gemma_norm, sandwich
from greenroom.models.layers.layer_inputs import LayerInput, LayerInputs
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.protocols import Shared
from greenroom.models.parts import Part
from greenroom.models.weights import Vector, Weights

_DEFAULT_ROPE = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


class Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: SmallCount | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    refused = ("enable_moe_block",)
    zero_centered = False

    vocab_size: Count = 262_144
    num_hidden_layers: SmallCount = 30
    sliding_window: Count | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None  # Text is causal either way.
    per_layer_config: dict[str, Heads] | None = None  # The newer spelling of the next two.
    global_head_dim: SmallCount = 512
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Natural | None = 256
    vocab_size_per_layer_input: Natural = 262_144

    @property
    def period(self) -> int:
        return 6

    def layer_type(self, layer: int) -> str:
        return FULL if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def rope_options(self, layer_type: str) -> dict[str, Any]:
        return super().rope_options(layer_type) or _DEFAULT_ROPE[layer_type]

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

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


class SharingAttention:
    """A layer that `shares_kv` has only queries. In another, the keys' projection may give the values too."""

    def __init__(self, config: Gemma4Config, weights: Weights, layer: int, name: str, kv: KeysAndValues) -> None:
        widths, bias, self.writes = qkv_widths(config), config.attention_bias, not config.shares_kv(layer)
        keys_are_values = config.attention_k_eq_v and config.layer_type(layer) == FULL
        letters = "q" if not self.writes else "qk" if keys_are_values else "qkv"
        stacked = {f"{name}.{letter}_proj": width for letter, width in zip(letters, widths, strict=False)}
        self.qkv = Linear(weights, stacked, config.hidden_size, bias=bias, least_bits=8)
        self.output = Linear(weights, {f"{name}.o_proj": config.hidden_size}, widths[0], bias=bias)
        self.query_norm = gemma_norm(config, weights, f"{name}.q_norm", config.head_size)
        self.key_norm = gemma_norm(config, weights, f"{name}.k_norm" if self.writes else None, config.head_size)
        self.value_norm = gemma_norm(config, weights, None, config.head_size)
        self.rope, self.kv = config.rope(config.layer_type(layer)), kv

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        queries, *others = self.qkv.each(ops, x)
        queries = self.query_norm(ops, queries)
        if self.writes:
            keys, values = self.key_norm(ops, others[0]), self.value_norm(ops, others[-1])
            ops.rope_and_store(queries, keys, values, shared(self.rope), self.kv.pages)
        else:
            ops.rope(queries, shared(self.rope), self.kv.head_dim)
        return ops.attend(queries, self.kv.pages, 1.0)


@dataclass
class Gemma4Block:
    body: SandwichBlock
    layer_input: LayerInput | None
    scalar: Vector

    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        hidden = self.body(ops, hidden, shared, last=last)
        if self.layer_input:
            hidden = self.layer_input(ops, hidden, shared, last=last)
        return ops.multiply(hidden, self.scalar.data)


def build(config: Gemma4Config, weights: Weights, cache: Cache) -> Model:
    latest_kv: dict[str, KeysAndValues] = {}  # By the type of layer.
    inputs = None
    if width := config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise ModelError("a vocab_size_per_layer_input below vocab_size is not supported")
        inputs = LayerInputs(config, weights, config.vocab_size_per_layer_input, width, lambda ops: decoder.embed(ops))

    def block(layer: int, name: str) -> Gemma4Block:
        own, layer_type = config.of_layer(layer), config.layer_type(layer)
        if not config.shares_kv(layer):
            latest_kv[layer_type] = keys_and_values(own, cache, layer)
        elif layer_type not in latest_kv:
            raise ModelError(f"num_kv_shared_layers leaves no {layer_type} layer for layer {layer} to share with")
        attention = SharingAttention(own, weights, layer, f"{name}.self_attn", latest_kv[layer_type])
        return Gemma4Block(
            sandwich(own, weights, name, attention),
            LayerInput(config, weights, layer, name, inputs) if inputs else None,
            Vector(weights, [Part(f"{name}.layer_scalar", (1,))]),
        )

    decoder = gemma_decoder(config, weights, block)
    return decoder


GEMMA4 = Family(("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"), Gemma4Config, build)
