"""Feed-forward layers."""

from dataclasses import dataclass

from torch import Tensor

from greenroom.kernels.operations import Activation, Operations
from greenroom.models.errors import ModelError
from greenroom.models.layers.linear import Linear
from greenroom.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "sigmoid": "sigmoid",
}


def find_activation(name: str) -> Activation:
    """From its name in a config."""
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported; the supported ones are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass
class Mlp:
    up: Linear
    activation: Activation
    down: Linear

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        return self.down(ops, ops.activate(self.up(ops, x), self.activation), add_to=add_to)


class GatedMlp:
    """A `fused` one is stored as gate_up_proj, unless GPTQModel has taken it apart."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        *,
        width: int,
        inner: int,
        activation: str,
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        inner = weights.share.cut(inner, "MLP columns")
        apart = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        stored, otherwise = ({f"{name}.gate_up_proj": 2 * inner}, apart) if fused else (apart, None)
        self.activation = find_activation(activation)
        self.gate_and_up = Linear(weights, stored, width, bias=bias, widths=[inner, inner], otherwise=otherwise)
        self.down = Linear(weights, {f"{name}.down_proj": width}, inner, bias=bias)

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        gate, up = self.gate_and_up.each(ops, x)
        return self.down(ops, ops.activate(gate, self.activation, up), add_to=add_to)
