"""What a drafting head is to the runner.

A head's row at position p takes a *state*, which sums up the tokens up to p, and the token at p + 1. It guesses the
token at p + 2. The model supplies the states of tokens that it has computed, and the head makes up the later ones.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from greenroom.kernels.operations import Operations


class Head(Protocol):
    taps: tuple[int, ...]  # The layers whose inputs it reads. One past the last stands for the last one's output.

    def read(self, ops: Operations, tapped: Sequence[Tensor]) -> Tensor:
        """The end of the model's own pass, which makes a state for each token."""

    def __call__(self, ops: Operations, states: Tensor) -> Tensor:
        """Issues the head's pass, and returns the state that goes with each of its guesses."""
