"""Norms."""

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.parts import Part, plus_one
from greenroom.models.weights import Vector, Weights


class RmsNorm:
    """Norms each `width` columns apart, so one that is as wide as a head norms each head. No `name`, no weight.

    A `zero_centered` weight is stored as its difference from 1.
    """

    def __init__(
        self, weights: Weights, name: str | None, width: int, epsilon: float, *, zero_centered: bool = False
    ) -> None:
        part = Part(f"{name}.weight", (width,), view=plus_one if zero_centered else None)
        self.weight = Vector(weights, [part]) if name else None
        self.width = width
        self.epsilon = epsilon

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        weight = self.weight.data if self.weight else None
        return ops.rms_norm(x, weight, self.epsilon, span=self.width, add_to=add_to)


class LayerNorm:
    def __init__(self, weights: Weights, name: str, width: int, epsilon: float) -> None:
        self.weight = Vector(weights, [Part(f"{name}.weight", (width,))])
        self.bias = Vector(weights, [Part(f"{name}.bias", (width,))])
        self.epsilon = epsilon

    def __call__(self, ops: Operations, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight.data, self.bias.data, self.epsilon)
