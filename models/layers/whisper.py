"""The layers that Whisper's encoder and decoder share. Keys have no bias, so they are projected apart."""

from torch import Tensor

from greenroom.kernels.operations import Activation, Operations
from greenroom.models.cache import KeysAndValues
from greenroom.models.layers.decoder import Block
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.mlp import Mlp
from greenroom.models.layers.norms import LayerNorm
from greenroom.models.layers.protocols import Mixer, Shared
from greenroom.models.weights import Weights

NORM_EPSILON = 1e-5


class SelfAttention:
    def __init__(self, weights: Weights, name: str, kv: KeysAndValues) -> None:
        width, self._kv = kv.kv_heads * kv.head_dim, kv
        inner = kv.kv_heads.times(kv.head_dim)
        stacked = {f"{name}.q_proj": inner, f"{name}.v_proj": inner}
        self._queries_and_values = Linear(weights, stacked, width, bias=True, least_bits=8)
        self._keys = Linear(weights, {f"{name}.k_proj": inner}, width, least_bits=8)
        self.output = Linear(weights, {f"{name}.out_proj": width}, inner, bias=True)

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        queries, values = self._queries_and_values.each(ops, x)
        ops.rope_and_store(queries, self._keys(ops, x), values, None, self._kv.pages)
        return ops.attend(queries, self._kv.pages, self._kv.head_dim**-0.5)


class CrossAttention:
    def __init__(self, weights: Weights, name: str, kv: KeysAndValues) -> None:
        width, self._kv = kv.kv_heads * kv.head_dim, kv
        inner = kv.kv_heads.times(kv.head_dim)
        self._queries = Linear(weights, {f"{name}.q_proj": inner}, width, bias=True, least_bits=8)
        self._keys = Linear(weights, {f"{name}.k_proj": inner}, width, least_bits=8)
        self._values = Linear(weights, {f"{name}.v_proj": inner}, width, bias=True, least_bits=8)
        self.output = Linear(weights, {f"{name}.out_proj": width}, inner, bias=True)

    def store(self, ops: Operations, source: Tensor) -> None:
        keys = self._keys(ops, source)
        ops.rope_and_store(keys, keys, self._values(ops, source), None, self._kv.pages)  # No query is rotated or kept.

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        return ops.attend(self._queries(ops, x), self._kv.pages, self._kv.head_dim**-0.5)


def closing_block(
    weights: Weights, name: str, attention_name: str, attention: Mixer, width: int, inner: int, activation: Activation
) -> Block:
    """A layer's last attention, and its MLP."""
    up = Linear(weights, {f"{name}.fc1": inner}, width, bias=True)
    mlp = Mlp(up, activation, Linear(weights, {f"{name}.fc2": width}, inner, bias=True))
    attention_norm = LayerNorm(weights, f"{name}.{attention_name}_layer_norm", width, NORM_EPSILON)
    return Block(attention_norm, attention, LayerNorm(weights, f"{name}.final_layer_norm", width, NORM_EPSILON), mlp)
