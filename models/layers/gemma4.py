"""The layers that Gemma 4 adds."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.experts import Routing
from greenroom.models.cache import KeysAndValues
from greenroom.models.layers.attention import qkv_widths
from greenroom.models.layers.decoder import Baggage
from greenroom.models.layers.experts import Experts, Router
from greenroom.models.layers.gemma import FeedForward, GemmaConfig, SandwichBlock, gemma_norm
from greenroom.models.layers.linear import Linear, look_up, table
from greenroom.models.layers.mlp import find_activation
from greenroom.models.layers.protocols import Shared
from greenroom.models.parts import Part
from greenroom.models.rope import Rope
from greenroom.models.weights import Vector, Weights


class SharingAttention:
    """`projected` is "qkv", or "qk" if the keys' projection gives the values too, or "q" to read another's KV."""

    def __init__(
        self, config: GemmaConfig, weights: Weights, name: str, projected: str, kv: KeysAndValues, rope: Rope
    ) -> None:
        widths, bias = qkv_widths(config, weights), config.attention_bias
        stacked = {f"{name}.{letter}_proj": width for letter, width in zip(projected, widths, strict=False)}
        self.qkv = Linear(weights, stacked, config.hidden_size, bias=bias, least_bits=8)
        self.output = Linear(weights, {f"{name}.o_proj": config.hidden_size}, widths[0], bias=bias)
        self.query_norm = gemma_norm(config, weights, f"{name}.q_norm", config.head_size)
        self.key_norm = gemma_norm(config, weights, f"{name}.k_norm" if "k" in projected else None, config.head_size)
        self.value_norm = gemma_norm(config, weights, None, config.head_size)
        self.kv = kv
        self.rope = rope

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        queries, *others = self.qkv.each(ops, x)
        queries = self.query_norm(ops, queries)
        if others:
            keys, values = self.key_norm(ops, others[0]), self.value_norm(ops, others[-1])
            ops.rope_and_store(queries, keys, values, shared(self.rope), self.kv.pages)
        else:
            ops.rope(queries, shared(self.rope), self.kv.head_dim)
        return ops.attend(queries, self.kv.pages, 1.0)


class BesideExperts:
    """The sum of a dense MLP and a mixture of experts. The router and each of the two have norms of their own."""

    def __init__(
        self,
        config: GemmaConfig,
        weights: Weights,
        name: str,
        dense: FeedForward,
        *,
        experts: int,
        top: int,
        inner: int,
    ) -> None:
        width, scales = config.hidden_size, f"{name}.router.per_expert_scale"
        self.dense = dense
        self.after_dense = gemma_norm(config, weights, f"{name}.post_feedforward_layernorm_1")
        self.router_norm = Vector(weights, [Part(f"{name}.router.scale", (width,), view=lambda x: x * width**-0.5)])
        self.epsilon = config.rms_norm_eps
        self.router = Router(weights, f"{name}.router.proj", Routing(top), width=width, experts=experts, scales=scales)
        self.before_experts = gemma_norm(config, weights, f"{name}.pre_feedforward_layernorm_2")
        self.experts = Experts(
            weights, f"{name}.experts", experts=experts, width=width, inner=inner, activation=config.hidden_activation
        )
        self.after_experts = gemma_norm(config, weights, f"{name}.post_feedforward_layernorm_2")

    def __call__(self, ops: Operations, hidden: Tensor) -> Tensor:
        choices = self.router(ops, ops.rms_norm(hidden, self.router_norm.data, self.epsilon))
        mixed = self.experts(ops, self.before_experts(ops, hidden), choices)
        return self.after_experts(ops, mixed, add_to=self.after_dense(ops, self.dense(ops, hidden)))


class LayerInputs:
    """A token's small vector for each layer, side by side: part looked up, and part projected from its embedding."""

    def __init__(
        self, config: GemmaConfig, weights: Weights, entries: int, width: int, embed: Callable[[Operations], Tensor]
    ) -> None:
        share, all_widths = weights.share, config.num_hidden_layers * width
        with share.holding(share.is_first):
            self.table = table(weights, "model.embed_tokens_per_layer", share.cut(entries, "tokens"), all_widths)
            stored = {"model.per_layer_model_projection": all_widths}
            self.projection = Linear(weights, stored, config.hidden_size, spread=True)
            self.norm = gemma_norm(config, weights, "model.per_layer_projection_norm", width)
        self.projection_scale = config.hidden_size**-0.5
        self.baggage = Baggage(self, all_widths, config.num_hidden_layers)
        self.width = width
        self.embed = embed

    def __call__(self, ops: Operations) -> Tensor:
        projected = ops.multiply(self.projection(ops, self.embed(ops)), self.projection_scale)
        both = self.norm(ops, projected, add_to=look_up(ops, self.table, self.width**0.5))
        return ops.multiply(both, 0.5**0.5)


class LayerInput:
    """Adds one layer's vector to the hidden state, which gates it."""

    def __init__(self, config: GemmaConfig, weights: Weights, layer: int, name: str, inputs: LayerInputs) -> None:
        self.inputs = inputs
        self.columns = slice(layer * inputs.width, (layer + 1) * inputs.width)
        self.gate = Linear(weights, {f"{name}.per_layer_input_gate": inputs.width}, config.hidden_size)
        self.activation = find_activation(config.hidden_activation)
        self.projection = Linear(weights, {f"{name}.per_layer_projection": config.hidden_size}, inputs.width)
        self.norm = gemma_norm(config, weights, f"{name}.post_per_layer_input_norm")

    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        own = shared(self.inputs)[:, self.columns]
        gated = ops.activate(self.gate(ops, hidden), self.activation, ops.keep_sampled(own) if last else own)
        return self.norm(ops, self.projection(ops, gated), add_to=hidden)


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
