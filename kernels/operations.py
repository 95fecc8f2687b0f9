"""The operations that models are written in, whatever the device.

Activations are float32 tensors of [row, column]. They have a row for each token of the step, or, after `keep_sampled`,
for each token whose logits are wanted. Token ids, positions, page tables and sampling settings come from the step.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from greenroom.messages.model import AttentionKind, Precision, Quantization

WeightFormat = Precision | Quantization


class PackedMatrix(NamedTuple):
    """A weight of [outputs, inputs], in the layout that its device reads fastest."""

    data: Tensor  # Bytes.
    outputs: int
    inputs: int
    format: WeightFormat


class KVPages(NamedTuple):
    """One layer's keys and values."""

    data: Tensor  # [page, head, elements]. The order of a head's elements is the device's own.
    group: int  # Which of a chunk's page tables leads to them.
    head_dim: int
    kind: AttentionKind = "full"
    window: int = 0


class Operations(Protocol):
    def embed(self, table: PackedMatrix) -> Tensor:
        """The table's row for each token."""

    def matmul(
        self, x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, add_to: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias`. With `add_to`, the result is added to that tensor in place, which is returned."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Each row over its root mean square, times the weight."""

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """`silu(gate) * up`."""

    def rope_angles(self, frequencies: Tensor) -> Tensor:
        """The cosines and then the sines of each token's position times the frequencies."""

    def rope_and_store(self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor, cache: KVPages) -> None:
        """Rotates the queries and keys in place, and writes the keys and values to the cache."""

    def attend(self, queries: Tensor, cache: KVPages, scale: float) -> Tensor:
        """Each token's attention to the cache, up to and including its own position."""

    def keep_sampled(self, x: Tensor) -> Tensor:
        """The rows that have a target, and the last row of each chunk that has `sampling`."""

    def sample(self, x: Tensor, head: PackedMatrix) -> None:
        """Makes the step's picks from the logits `x @ head.T`, which exist for only a few rows at a time."""
