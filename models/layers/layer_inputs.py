"""Gemma 4's per-layer embeddings: each token has a small vector for each layer, which gates an addition to it."""

from collections.abc import Callable

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.layers.gemma import GemmaConfig, gemma_norm
from greenroom.models.layers.linear import Linear, table
from greenroom.models.layers.mlp import find_activation
from greenroom.models.layers.protocols import Shared
from greenroom.models.weights import Weights


class LayerInputs:
    """Those of all the layers, side by side: part looked up, and part projected from the token's embedding."""

    def __init__(
        self, config: GemmaConfig, weights: Weights, entries: int, width: int, embed: Callable[[Operations], Tensor]
    ) -> None:
        all_widths = config.num_hidden_layers * width
        self.table = table(weights, "model.embed_tokens_per_layer", entries, all_widths)
        self.projection = Linear(weights, {"model.per_layer_model_projection": all_widths}, config.hidden_size)
        self.projection_scale = config.hidden_size**-0.5
        self.norm = gemma_norm(config, weights, "model.per_layer_projection_norm", width)
        self.width = width
        self.embed = embed

    def __call__(self, ops: Operations) -> Tensor:
        projected = ops.multiply(self.projection(ops, self.embed(ops)), self.projection_scale)
        both = self.norm(ops, projected, add_to=ops.embed(self.table.packed, self.width**0.5))
        return ops.multiply(both, 0.5**0.5)


class LayerInput:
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
