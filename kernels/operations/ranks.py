"""What the ranks of a layout do together. All the slices of a stage must issue the same ones, in the same order.

A matrix is only ever cut by its outputs, and no sum crosses ranks, so the results have the bits of one device.
`widths` and `entries` give each slice's share, in order. With one share, each is just the plain operation.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from greenroom.kernels.operations.experts import Choices, ExpertMlps
from greenroom.kernels.operations.tensors import PackedMatrix


class RankOperations(Protocol):
    def own(self, whole: Tensor, widths: Sequence[int]) -> Tensor:
        """A view of this slice's columns."""

    def gather(self, part: Tensor, widths: Sequence[int], *, into: Tensor | None = None) -> Tensor:
        """Every slice's columns, side by side. With `into`, the part is `own(into)`, and the rest is filled in."""

    def embed(self, table: PackedMatrix, entries: Sequence[int], scale: float = 1.0) -> Tensor:
        """`embed`, where the table is this slice's run of the vocabulary."""

    def sample(
        self,
        x: Tensor,
        head: PackedMatrix,
        entries: Sequence[int],
        bias: Tensor | None = None,
        softcap: float | None = None,
    ) -> None:
        """`sample`, where the head and the bias are this slice's run. Every slice makes the same picks."""

    def send(self, x: Tensor) -> None:
        """Passes the tokens' rows to the next stage, and doesn't wait for it. A stage that sends makes no picks."""

    def receive(self, width: int) -> Tensor:
        """What the stage before has sent, in the same order."""

    def mix_sliced(
        self,
        x: Tensor,
        choices: Choices,
        mlps: ExpertMlps,
        inner: Sequence[int],
        widths: Sequence[int],
        *,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`mix`, where this slice has its share of every expert's inner width, and of its outputs."""

    def mix_dealt(
        self, x: Tensor, choices: Choices, mlps: ExpertMlps, counts: Sequence[int], *, add_to: Tensor | None = None
    ) -> Tensor:
        """`mix`, where each slice of each replica in turn has a run of so many whole experts.

        With several replicas, each must take part in every pass, even with no tokens. No adapter changes the experts.
        """
