"""The operations that models are written in, whatever the device.

Activations are tensors of [row, column], of a type that the device chooses. They have a row for each token of the step,
or, after `keep_sampled`, for each token whose logits are wanted. Token ids, positions, page tables and sampling
settings come from the step. Vectors are float32.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from greenroom.kernels.operations.adapters import AdapterSlots
from greenroom.kernels.operations.experts import ExpertOperations
from greenroom.kernels.operations.latent import LatentOperations
from greenroom.kernels.operations.ranks import RankOperations
from greenroom.kernels.operations.recurrent import RecurrentOperations
from greenroom.kernels.operations.tensors import Activation, KVPages, PackedMatrix, WeightFormat

__all__ = ["Activation", "KVPages", "Operations", "PackedMatrix", "WeightFormat"]


class Operations(Protocol):
    experts: ExpertOperations
    recurrent: RecurrentOperations
    latent: LatentOperations
    adapters: AdapterSlots
    ranks: RankOperations

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Tensor:
        """The table's row for each token, times the scale."""

    def embed_positions(self, table: PackedMatrix) -> Tensor:
        """The table's row for each token's position."""

    def given(self, width: int, *, exact: bool = False) -> Tensor:
        """Activations that the host writes before a launch, a row for each token in the chunks' order.

        They start as zeros, and no operation may change them. `exact` ones are float32, as RoPE's angles must be.
        """

    def matmul(
        self, x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, add_to: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias`. With `add_to`, the result is added to that tensor in place, which is returned."""

    def rms_norm(
        self, x: Tensor, weight: Tensor | None, epsilon: float, *, span: int | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        """Each row, or each `span` columns of it, over its root mean square, times a weight as long as either."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """Each row less its mean, over its standard deviation, times the weight, plus the bias."""

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        """`kind(x) * times`."""

    def add(self, x: Tensor, y: Tensor | float) -> Tensor:
        """`y` is activations or a vector, with as many columns as `x` or with one."""

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        """`y` is as for `add`."""

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """A copy of the parts, side by side."""

    def scale_by_position(self, x: Tensor, period: int, factor: float) -> Tensor:
        """`x * (1 + factor * log1p((position + 1) // period))`."""

    def rope_angles(self, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        """The cosines and then the sines of each token's position times the frequencies, each times the scale.

        The frequencies are a vector, or a row for each of `Chunk.regime`'s values.
        """

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> None:
        """Rotates the start of each head in place: with n frequencies, dimension i turns with dimension i + n."""

    def rope_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor | None, cache: KVPages
    ) -> None:
        """Does `rope` on the queries and keys if there are angles, and writes the keys and values to the cache."""

    def attend(
        self,
        queries: Tensor,
        cache: KVPages,
        scale: float,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Each token's attention to the cache, from `first_visible` up to and including its horizon.

        In a cache of the cross kind, every token sees the first `window` positions instead, whatever its own.
        Scaled scores become `softcap * tanh(score / softcap)`. A sink is one more score for a head, with no value.
        """

    def keep_sampled(self, x: Tensor) -> Tensor:
        """The rows that have a target, and each chunk's `picked_rows`."""

    def sample(self, x: Tensor, head: PackedMatrix, bias: Tensor | None = None, softcap: float | None = None) -> None:
        """Makes the step's picks from the logits `x @ head.T + bias`, which exist for only a few rows at a time."""

    def guess(self, x: Tensor, head: PackedMatrix, token_ids: Tensor | None = None) -> None:
        """`sample` for a drafting head, with the noise that the model will have one position further on.

        A pick is one of the head's outputs. Each has the noise of the model's token that `token_ids` gives for it.
        """
