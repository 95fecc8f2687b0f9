"""What a block asks of the layers within it."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

from torch import Tensor

from greenroom.kernels.operations import Operations

Norm = Callable[[Operations, Tensor], Tensor]

# Gives what several layers need, such as RoPE's angles, computed once in a pass for each distinct source.
Shared = Callable[[Callable[[Operations], Tensor]], Tensor]


def sharing(ops: Operations) -> Shared:
    """For one pass."""
    return cache(lambda source: source(ops))


class Residual(Protocol):
    """An MLP, a mixture of experts or a projection: it treats each row alone, and can add its result in place."""

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor: ...


class Mixer(Protocol):
    """Attention or a recurrence. The block applies `output`, to the rows that it still needs."""

    @property
    def output(self) -> Residual: ...

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor: ...
