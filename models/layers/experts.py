"""Mixtures of experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.experts import Choices, ClampedSwiglu, ExpertMlps, Projections, Routing
from greenroom.models.config import Natural, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.mlp import find_activation
from greenroom.models.layers.protocols import Residual
from greenroom.models.layers.standard import StandardConfig
from greenroom.models.parts import Part, transposed
from greenroom.models.share import Cut
from greenroom.models.weights import Matrix, Vector, Weights


class MixtureConfig(StandardConfig, frozen=True, kw_only=True):
    """The number of experts has two spellings. A family gives its default for the second."""

    num_experts: Natural | None = None
    num_local_experts: Natural
    num_experts_per_tok: SmallCount

    @property
    def experts(self) -> int:
        return self.num_local_experts if self.num_experts is None else self.num_experts


class Router:
    """`correction` and `scales` name tensors with a number for each expert.

    It is never quantized: it is small, and a changed choice moves the result far more than a rounded weight does.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        routing: Routing,
        *,
        width: int,
        experts: int,
        bias: bool = False,
        correction: str | None = None,
        scales: str | None = None,
        also_named: str | None = None,
    ) -> None:
        try:
            routing.check(experts)
        except ValueError as error:
            raise ModelError(f"config.json is not valid: {error}") from None

        def vector(tensor: str | None) -> Vector | None:
            return Vector(weights, [Part(tensor, (experts,))]) if tensor else None

        otherwise = (Part(f"{also_named}.weight", (experts, width)),) if also_named else ()
        part = Part(f"{name}.weight", (experts, width), otherwise=otherwise)
        self.matrix = Matrix(weights, [part], width, least_bits=16)
        self.routing = routing
        self.vectors = vector(f"{name}.bias" if bias else None), vector(correction), vector(scales)

    def __call__(self, ops: Operations, x: Tensor) -> Choices:
        bias, correction, scales = (vector.data if vector else None for vector in self.vectors)
        return ops.experts.route(x, self.matrix.packed, self.routing, bias=bias, correction=correction, scales=scales)


class ExpertParts(NamedTuple):
    """Where a checkpoint keeps one expert."""

    gate_and_up: Part
    down: Part
    biases: tuple[Part, Part] | None = None


class Sizes(NamedTuple):
    experts: int
    width: int
    inner: int


Storage = Callable[[str, Sizes, int], ExpertParts]  # From the tensors' prefix, the sizes and the expert's number.


def apart(name: str, sizes: Sizes, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> list[Part]:
    """An expert's three matrices, in a checkpoint that has tensors for each expert."""
    shapes = (sizes.inner, sizes.width), (sizes.inner, sizes.width), (sizes.width, sizes.inner)
    return [Part(f"{name}.{projection}.weight", shape) for projection, shape in zip(names, shapes, strict=True)]


def fused(name: str, sizes: Sizes, expert: int, otherwise: Sequence[Part] = ()) -> ExpertParts:
    """Tensors of [expert, output, input], as transformers holds them, or `otherwise` the expert's own three."""
    experts, width, inner = sizes
    gate, up, down = otherwise or apart(f"{name}.{expert}", sizes)
    return ExpertParts(
        Part(f"{name}.gate_up_proj", (experts, 2 * inner, width), expert, otherwise=(gate, up)),
        Part(f"{name}.down_proj", (experts, width, inner), expert, otherwise=(down,)),
    )


def fused_transposed(name: str, sizes: Sizes, expert: int) -> ExpertParts:
    """Tensors of [expert, input, output], or the expert's own three."""
    gate_and_up, down = (
        replace(part, shape=(sizes.experts, *reversed(part.selected_shape)), view=transposed)
        for part in fused(name, sizes, expert)[:2]
    )
    return ExpertParts(gate_and_up, down)


class _Stack:
    """A projection for each expert that is `dealt` here. They are declared in a row, so they lie at one stride."""

    def __init__(
        self, weights: Weights, parts: Sequence[Part], biases: Sequence[Part], inputs: int, outputs: Cut, dealt: Cut
    ) -> None:
        declared, start_bytes = [], weights.size_bytes
        for expert, part in enumerate(parts):
            with weights.share.holding(expert in dealt.own):
                declared.append(Matrix(weights, [part], inputs, cut=outputs))
        self.matrices = [declared[expert] for expert in dealt.own]
        self.stride_bytes = (weights.size_bytes - start_bytes) // dealt.held
        cut = Cut.joined([outputs] * len(biases)) if dealt.is_whole else dealt.times(outputs)
        self.bias = Vector(weights, biases, cut=cut) if biases else None

    @property
    def projections(self) -> Projections:
        first, outputs, inputs, format = self.matrices[0].packed
        data = first.as_strided((len(self.matrices), len(first)), (self.stride_bytes, 1))
        return Projections(data, outputs, inputs, format, self.bias.data if self.bias else None)


class Experts:
    """Gated MLPs, of which each row takes those that a router chose.

    A rank has either a slice of every expert, or some whole ones.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        *,
        experts: int,
        width: int,
        inner: int,
        activation: str | ClampedSwiglu,
        stored: Storage = fused,
        weighs_input: bool = False,
    ) -> None:
        self.sizes = Sizes(experts, width, inner)
        each = [stored(name, self.sizes, expert) for expert in range(experts)]
        biases = [parts.biases for parts in each if parts.biases]
        share, self._inner, self._width = weights.share, Cut.of(inner), Cut.of(width)
        self._dealt = dealt = share.experts(experts)
        if not share.layout.whole_experts:
            self._inner, self._width = share.cut(inner, "columns of an expert"), share.cut(width, "hidden columns")
        doubled = Cut.joined([self._inner] * 2)
        self.gate_and_up = _Stack(weights, [x.gate_and_up for x in each], [x[0] for x in biases], width, doubled, dealt)
        self.down = _Stack(weights, [x.down for x in each], [x[1] for x in biases], inner, self._width, dealt)
        self.activation = find_activation(activation) if isinstance(activation, str) else activation
        self.weighs_input = weighs_input

    def __call__(self, ops: Operations, x: Tensor, choices: Choices, *, add_to: Tensor | None = None) -> Tensor:
        mlps = ExpertMlps(self.gate_and_up.projections, self.down.projections, self.activation, self.weighs_input)
        if self._dealt.is_whole:
            return ops.ranks.mix_sliced(x, choices, mlps, self._inner.widths, self._width.widths, add_to=add_to)
        return ops.ranks.mix_dealt(x, choices, mlps, self._dealt.widths, add_to=add_to)


@dataclass
class Mixture:
    """Takes an MLP's place. Every row also goes through `shared`, times the sigmoid of `shared_gate`'s one output."""

    router: Router
    experts: Experts
    shared: Residual | None = None
    shared_gate: Linear | None = None

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        if self.shared and self.shared_gate:
            gated = ops.multiply(self.shared(ops, x), ops.activate(self.shared_gate(ops, x), "sigmoid"))
            add_to = gated if add_to is None else ops.add(add_to, gated)
        elif self.shared:
            add_to = self.shared(ops, x, add_to=add_to)
        return self.experts(ops, x, self.router(ops, x), add_to=add_to)
