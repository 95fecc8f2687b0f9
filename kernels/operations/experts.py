"""Mixtures of experts. A router chooses a few experts for each row, and only those experts' weights are read."""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from greenroom.kernels.operations.tensors import Activation, PackedMatrix, WeightFormat

MAX_EXPERTS = 1024


class Routing(NamedTuple):
    """How a row's logits become a choice of experts, and a weight for each.

    Experts rank by their logits or, if the router has a correction, by their scores plus that. The lower expert or
    group wins a tie. A softmax over the chosen logits alone is a softmax over all of them, normalized.
    """

    top: int
    score: Literal["softmax", "sigmoid"] = "softmax"  # An expert's weight is its score,
    normalize: bool = True  # over the sum of the chosen scores,
    scale: float = 1.0  # times this.
    groups: int = 1  # The experts form this many equal runs,
    top_groups: int = 1  # and only this many of those are open to a row.
    group_best: Literal[1, 2] = 1  # A group ranks by its best expert, or by the sum of its best two.

    def check(self, experts: int) -> None:
        """Raises `ValueError` unless it can choose among so many experts."""
        if not 0 < experts <= MAX_EXPERTS:
            raise ValueError(f"a layer has from 1 to {MAX_EXPERTS} experts, not {experts}")
        if self.groups < 1 or experts % self.groups or experts // self.groups < self.group_best:
            raise ValueError(f"{experts} experts don't form {self.groups} equal groups of {self.group_best} or more")
        if not 0 < self.top_groups <= self.groups:
            raise ValueError(f"a token can't choose {self.top_groups} of {self.groups} groups of experts")
        if not 0 < self.top <= (candidates := experts // self.groups * self.top_groups):
            raise ValueError(f"a token can't choose {self.top} of {candidates} experts")


class Choices(NamedTuple):
    """What `route` chose. Its tensors are the device's own, and only `mix` reads them."""

    experts: Tensor  # [row, top], int32. A row's are distinct and rising, even if its logits are NaN.
    weights: Tensor  # [row, top], float32.
    among: int  # How many experts there are.


class Projections(NamedTuple):
    """A packed matrix of [outputs, inputs] for each expert."""

    data: Tensor  # [expert, byte]
    outputs: int
    inputs: int
    format: WeightFormat
    bias: Tensor | None = None  # A vector of each expert's outputs in turn.

    def matrix(self, expert: int) -> PackedMatrix:
        return PackedMatrix(self.data[expert], self.outputs, self.inputs, self.format)


class ClampedSwiglu(NamedTuple):
    """gpt-oss's `gate * sigmoid(alpha * gate) * (up + 1)`, where gate is at most the limit, and up is within it."""

    alpha: float
    limit: float


class ExpertMlps(NamedTuple):
    """Each expert computes `down(activation(gate(x)) * up(x))`."""

    gate_and_up: Projections  # All the gate's outputs come first.
    down: Projections
    activation: Activation | ClampedSwiglu
    weighs_input: bool = False  # An expert's weight multiplies its input, and not its result.

    def check(self, experts: int, *, own_inner: int = 0, own_outputs: int = 0) -> None:
        """Raises `ValueError` unless the projections fit each other. A slice of them names its shares."""
        up, down = self.gate_and_up, self.down
        if not len(up.data) == len(down.data) == experts:
            raise ValueError(f"expected the matrices of {experts} experts")
        if (up.outputs, down.outputs) != (2 * (own_inner or down.inputs), own_outputs or up.inputs):
            raise ValueError("an expert's down projection must fit its gate and up projections")
        if self.weighs_input and up.bias is not None:  # So kernels may weigh the gate and up, which are linear.
            raise ValueError("experts that weigh their input can't have a bias")


class ExpertOperations(Protocol):
    def route(
        self,
        x: Tensor,
        router: PackedMatrix,
        routing: Routing,
        *,
        bias: Tensor | None = None,
        correction: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Choices:
        """Chooses by the float32 logits `x @ router.T + bias`. Each expert's weight is multiplied by its scale."""

    def mix(self, x: Tensor, choices: Choices, mlps: ExpertMlps, *, add_to: Tensor | None = None) -> Tensor:
        """The weighted results of each row's experts, added one by one from the lowest, to `add_to` or to zero."""
