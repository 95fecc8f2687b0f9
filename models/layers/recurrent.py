"""Mixers that carry a state of fixed size from token to token, in place of keys and values."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.recurrent import MAX_TAPS, Decay, HeadShape, StateSlots
from greenroom.models.cache import Cache, Room
from greenroom.models.errors import ModelError
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Shared
from greenroom.models.parts import Part, View, transposed
from greenroom.models.share import Cut
from greenroom.models.weights import Vector, Weights

Silu = Literal["silu", "swish"]  # The only activation that these layers have.


def ungroup(groups: int, widths: Sequence[int]) -> View:
    """Sorts stacked projections of these widths, which are stored as one group's part of each and then the next's."""

    def view(rows: Tensor) -> Tensor:
        pieces = torch.unflatten(rows, 0, (groups, -1)).split_with_sizes([width // groups for width in widths], dim=1)
        return torch.cat([piece.flatten(0, 1) for piece in pieces])

    return view


def _slots(room: Room) -> StateSlots:
    return StateSlots(room.data, room.group)


class Site(NamedTuple):
    """Where a mixer is in its model."""

    weights: Weights
    cache: Cache
    layer: int
    name: str
    width: int

    def vector(self, name: str, *shape: int, view: View | None = None) -> Vector:
        """The first dimension may be a `Cut`. A view must make it the last."""
        cut = Cut.joined(shape[:1] * math.prod(shape[1:]))
        return Vector(self.weights, [Part(f"{self.name}.{name}", shape, view=view)], cut=cut)


class Convolution:
    def __init__(self, site: Site, width: Cut, taps: int, *, bias: bool) -> None:
        if not 2 <= taps <= MAX_TAPS:
            raise ModelError(f"a convolution kernel of {taps} is not supported; it must be from 2 to {MAX_TAPS}")
        self.weight = site.vector("conv1d.weight", width, 1, taps, view=lambda stored: stored[:, 0].T)
        self.bias = site.vector("conv1d.bias", width) if bias else None
        self.window = site.cache.state(site.layer, width.times(taps - 1))

    def __call__(self, ops: Operations, x: Tensor) -> Tensor:
        return ops.recurrent.convolve(x, self.weight.data, self.bias.data if self.bias else None, _slots(self.window))


class Mamba:
    """With an `epsilon`, the steps, keys and queries are normed, as in Jamba."""

    def __init__(
        self,
        site: Site,
        *,
        inner: int,
        key_dim: int,
        step_rank: int | Literal["auto"],
        taps: int,
        bias: bool,
        convolution_bias: bool,
        epsilon: float | None = None,
    ) -> None:
        weights, cache, layer, name, width = site
        rank = -(-width // 16) if step_rank == "auto" else step_rank
        self.inner = inner = weights.share.cut(inner, "Mamba columns")
        widths = {"dt": rank, "b": key_dim, "c": key_dim}
        self.input = Linear(weights, {f"{name}.in_proj": 2 * inner}, width, bias=bias, widths=[inner, inner])
        self.convolution = Convolution(site, inner, taps, bias=convolution_bias)
        # These two are small, and their errors would build up in the state. Every slice needs all that the first gives.
        selected = list(widths.values())
        self.select = Linear(weights, {f"{name}.x_proj": sum(selected)}, int(inner), least_bits=16, widths=selected)
        self.steps = Linear(weights, {f"{name}.dt_proj": inner}, rank, bias=True, least_bits=16)
        self.norms = [RmsNorm(weights, f"{name}.{x}_layernorm", widths[x], epsilon) for x in widths] if epsilon else []
        self.log_rates = site.vector("A_log", inner, key_dim, view=transposed)
        self.skip = site.vector("D", inner)
        self.state = cache.state(layer, inner.times(key_dim))
        self.output = Linear(weights, {f"{name}.out_proj": width}, inner, bias=bias)

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        x, gate = self.input.each(ops, x)
        x = self.convolution(ops, x)
        steps, keys, queries = selected = self.select.each(ops, ops.ranks.gather(x, self.inner.widths))
        if self.norms:
            steps, keys, queries = (norm(ops, part) for norm, part in zip(self.norms, selected, strict=True))
        x = ops.recurrent.selective_scan(
            x, self.steps(ops, steps), keys, queries, self.log_rates.data, self.skip.data, _slots(self.state)
        )
        return ops.activate(gate, "silu", x)


class Heads:
    """The rates and the state of heads that each hold a matrix."""

    def __init__(self, site: Site, shape: HeadShape) -> None:
        if shape.heads % shape.groups:
            raise ModelError(f"{shape.heads} recurrent heads can't share {shape.groups} groups of keys evenly")
        self.count, groups = site.weights.share.heads(shape.heads, shape.groups, ("recurrent heads", "groups of keys"))
        self.groups = groups.held
        self.key_width, self.value_width = groups.times(shape.key_dim), self.count.times(shape.value_dim)
        self._log_rates = site.vector("A_log", self.count)
        self._step_bias = site.vector("dt_bias", self.count)
        self._state = site.cache.state(site.layer, self.value_width.times(shape.key_dim))

    @property
    def decay(self) -> Decay:
        return Decay(self._log_rates.data, self._step_bias.data)

    @property
    def slots(self) -> StateSlots:
        return _slots(self._state)


class Mamba2:
    """The gate comes before the norm, which takes each group apart, as in the kernels that Mamba-2 is trained with."""

    def __init__(
        self,
        site: Site,
        shape: HeadShape,
        *,
        taps: int,
        bias: bool,
        convolution_bias: bool,
        step_range: tuple[float, float],
        epsilon: float,
    ) -> None:
        self.heads = heads = Heads(site, shape)
        weights, name, inner = site.weights, site.name, heads.value_width
        convolved = [inner, heads.key_width, heads.key_width]
        self.widths = [width.held for width in convolved]
        widths = [inner, Cut.joined(convolved), heads.count]
        self.input = Linear(weights, {f"{name}.in_proj": sum(widths)}, site.width, bias=bias, widths=widths)
        self.convolution = Convolution(site, Cut.joined(convolved), taps, bias=convolution_bias)
        self.skip = site.vector("D", heads.count)
        self.step_range = step_range
        # A group may lie on several slices, so each norms all the columns.
        self.norm_weight = site.vector("norm.weight", int(inner))
        self.norm_span = inner // shape.groups
        self.epsilon = epsilon
        self.output = Linear(weights, {f"{name}.out_proj": site.width}, int(inner), bias=bias, spread=True)

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        gate, x, steps = self.input.each(ops, x)
        x, keys, queries = self.convolution(ops, x).split_with_sizes(self.widths, dim=1)
        heads, skip = self.heads, self.skip.data
        x = ops.recurrent.grouped_scan(
            x, steps, keys, queries, heads.decay, skip, heads.slots, groups=heads.groups, step_range=self.step_range
        )
        gated = ops.ranks.gather(ops.activate(gate, "silu", x), heads.value_width.widths)
        return ops.rms_norm(gated, self.norm_weight.data, self.epsilon, span=self.norm_span)


class GatedDeltaNet:
    """Each head is normed before the gate. `grouped` projections are stored a group at a time, as Qwen3-Next's are."""

    def __init__(self, site: Site, shape: HeadShape, *, taps: int, epsilon: float, grouped: bool) -> None:
        self.heads = heads = Heads(site, shape)
        weights, prefix, inner = site.weights, f"{site.name}.in_proj_", heads.value_width
        convolved = [heads.key_width, heads.key_width, inner]
        self.widths = [width.held for width in convolved]
        apart = {"qkv": Cut.joined(convolved), "z": inner, "b": heads.count, "a": heads.count}
        together = {"qkvz": [*convolved, inner], "ba": [heads.count] * 2} if grouped else {}
        stored = {x: sum(widths) for x, widths in together.items()} or apart
        self.input = Linear(
            weights,
            {prefix + x: outputs for x, outputs in stored.items()},
            site.width,
            least_bits=8,
            widths=list(apart.values()),
            reorder={prefix + x: ungroup(shape.groups, widths) for x, widths in together.items()},
        )
        self.convolution = Convolution(site, apart["qkv"], taps, bias=False)
        self.norm = RmsNorm(weights, f"{site.name}.norm", shape.value_dim, epsilon)
        self.output = Linear(weights, {f"{site.name}.out_proj": site.width}, inner)

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        x, gate, strengths, steps = self.input.each(ops, x)
        queries, keys, values = self.convolution(ops, x).split_with_sizes(self.widths, dim=1)
        heads = self.heads
        x = ops.recurrent.delta_rule(
            values, steps, keys, queries, heads.decay, strengths, heads.slots, groups=heads.groups
        )
        return ops.activate(gate, "silu", self.norm(ops, x))
