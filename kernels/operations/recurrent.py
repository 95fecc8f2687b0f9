"""Layers that carry a state of fixed size from each token to the next.

A chunk runs its tokens in order. It starts from the state in its source slot, or from zeros at position 0, and leaves
the state after its last token in its target slot. State is float32 wherever it is held, so the bits can't depend on
where a chunk ends. How a slot is laid out is up to each device.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX_TAPS = 16


class StateSlots(NamedTuple):
    data: Tensor  # [slot, element], float32
    group: int  # `Chunk.pages[group]` is the source slot and the target slot.

    def check(self, elements: int) -> None:
        if self.data.dtype != torch.float32 or self.data.shape[1:] != (elements,) or self.data.stride(1) != 1:
            raise ValueError(f"a slot must hold {elements} contiguous float32 numbers")


class Decay(NamedTuple):
    """How fast each head forgets. A token's step is softplus(its input + step_bias), and multiplies the head's state by
    exp(-step * exp(log_rates))."""

    log_rates: Tensor
    step_bias: Tensor


class RecurrentOperations(Protocol):
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateSlots) -> Tensor:
        """SiLU of a causal convolution of each column by itself. `weight` is [tap, column] flattened, oldest tap first.

        The state is the rows before the chunk, one fewer than the taps.
        """

    def selective_scan(
        self,
        x: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        log_rates: Tensor,
        skip: Tensor,
        state: StateSlots,
    ) -> Tensor:
        """Mamba's scan, whose B and C are the keys and queries. The state and `log_rates` are [key, column] flattened.

        With step = softplus(steps), state = state * exp(-step * exp(log_rates)) + outer(key, step * x), and the
        result is query @ state + skip * x.
        """

    def grouped_scan(
        self,
        x: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        decay: Decay,
        skip: Tensor,
        state: StateSlots,
        *,
        groups: int,
        step_range: tuple[float, float],
    ) -> Tensor:
        """Mamba-2's scan: the same, but a head's columns share one step, rate and skip, and the step is clamped.

        `steps` has a column for each head. Neighbouring heads form a group, which has keys and queries of its own.
        """

    def delta_rule(
        self,
        values: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        decay: Decay,
        strengths: Tensor,
        state: StateSlots,
        *,
        groups: int,
    ) -> Tensor:
        """The gated delta rule, with heads and groups as above. Keys and queries are scaled to a length of 1.

        After a head's state has decayed, state += outer(key, sigmoid(strength) * (value - key @ state)), and the result
        is query @ state / sqrt(len(query)).
        """


def convolution_taps(x: Tensor, weight: Tensor) -> int:
    taps = len(weight) // x.shape[1]
    if not 2 <= taps <= MAX_TAPS:
        raise ValueError(f"a convolution has 2 to {MAX_TAPS} taps, not {taps}")
    return taps


class HeadShape(NamedTuple):
    """The sizes of a scan in which each head's state is a matrix, [key_dim, value_dim]."""

    heads: int
    groups: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, values: Tensor, steps: Tensor, keys: Tensor, groups: int) -> "HeadShape":
        heads = steps.shape[1]
        if groups < 1 or heads % groups or keys.shape[1] % groups or values.shape[1] % heads:
            raise ValueError("values must divide evenly among heads, and heads and keys among groups")
        return cls(heads, groups, keys.shape[1] // groups, values.shape[1] // heads)

    @property
    def key_width(self) -> int:
        return self.groups * self.key_dim

    @property
    def value_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def state_elements(self) -> int:
        return self.key_dim * self.value_width
