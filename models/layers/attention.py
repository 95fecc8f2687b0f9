"""Grouped-query attention."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.cache import Cache, KeysAndValues
from greenroom.models.config import AttentionConfig
from greenroom.models.errors import ModelError
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.protocols import Norm, Shared
from greenroom.models.parts import View
from greenroom.models.share import Cut
from greenroom.models.weights import Vector, Weights

Rotation = Callable[[Operations], Tensor]  # Gives RoPE's angles, as a `Rope` does.


class Projections(NamedTuple):
    qkv: Linear
    output: Linear


def projections(
    config: AttentionConfig,
    weights: Weights,
    name: str,
    *,
    bias: bool = False,
    output_bias: bool | None = None,
    interleaved: bool = False,
    inputs: int | None = None,
) -> Projections:
    """q_proj, k_proj, v_proj and o_proj. In `interleaved` ones, RoPE turns each dimension with its neighbor."""
    query_width, kv_width, _ = qkv_widths(config, weights)
    stacked = {f"{name}.q_proj": query_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
    turned = [f"{name}.q_proj", f"{name}.k_proj"] if interleaved else []
    reorder = dict.fromkeys(turned, deinterleave(config.head_size))
    output_bias = bias if output_bias is None else output_bias
    return Projections(
        Linear(weights, stacked, inputs or config.hidden_size, bias=bias, least_bits=8, reorder=reorder),
        Linear(weights, {f"{name}.o_proj": config.hidden_size}, query_width, bias=output_bias),
    )


def qkv_widths(config: AttentionConfig, weights: Weights) -> tuple[Cut, Cut, Cut]:
    (heads, kv_heads), head_size = weights.share.heads(config.num_attention_heads, config.kv_heads), config.head_size
    if not head_size or head_size % 2:
        raise ModelError(f"attention needs an even head_dim, not {head_size}")
    return heads.times(head_size), kv_heads.times(head_size), kv_heads.times(head_size)


def deinterleave(head_dim: int) -> View:
    """Puts each head's even rows before its odd ones, which is the order that RoPE's kernels pair them in."""
    return lambda rows: rows.view(-1, head_dim // 2, 2, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)


def keys_and_values(config: AttentionConfig, cache: Cache, layer: int) -> KeysAndValues:
    kind, window = config.reach(layer)
    kind = "full" if window >= config.context_tokens else kind
    _, kv_heads = cache.share.heads(config.num_attention_heads, config.kv_heads)
    return cache.keys_and_values(layer, kv_heads, config.head_size, kind, window)


@dataclass
class Attention:
    """The norms come before the rotation."""

    projections: Projections
    kv: KeysAndValues
    rope: Rotation | None
    _: KW_ONLY
    scale: float | None = None  # By default, one over the root of the head's size.
    softcap: float | None = None
    sinks: Vector | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    @property
    def output(self) -> Linear:
        return self.projections.output

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        queries, keys, values = self.projections.qkv.each(ops, x)
        return self.mix(ops, queries, keys, values, shared)

    def mix(self, ops: Operations, queries: Tensor, keys: Tensor, values: Tensor, shared: Shared) -> Tensor:
        queries = self.query_norm(ops, queries) if self.query_norm else queries
        keys = self.key_norm(ops, keys) if self.key_norm else keys
        ops.rope_and_store(queries, keys, values, shared(self.rope) if self.rope else None, self.kv.pages)
        scale, sinks = self.scale or self.kv.head_dim**-0.5, self.sinks.data if self.sinks else None
        return ops.attend(queries, self.kv.pages, scale, softcap=self.softcap, sinks=sinks)
