"""Projections and embeddings."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.parts import Part, View, transposed
from greenroom.models.weights import LeastBits, Matrix, Vector, Weights


class Linear:
    """One projection, or several of the same input, stacked so that they are a single matmul.

    `widths` is how `each` cuts the result, if not by name. `reorder` permutes a projection's outputs while loading.
    """

    def __init__(
        self,
        weights: Weights,
        outputs_by_name: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        least_bits: LeastBits = 4,
        widths: Sequence[int] | None = None,
        reorder: Mapping[str, View] | None = None,
        stored_transposed: bool = False,
    ) -> None:
        assert not (reorder and stored_transposed)
        matrices, biases = [], []
        for name, outputs in outputs_by_name.items():
            view = (reorder or {}).get(name)
            biases.append(Part(f"{name}.bias", (outputs,), view=view))
            shape, view = ((inputs, outputs), transposed) if stored_transposed else ((outputs, inputs), view)
            matrices.append(Part(f"{name}.weight", shape, view=view))
        self.widths = list(widths or outputs_by_name.values())
        self.matrix = Matrix(weights, matrices, inputs, least_bits=least_bits)
        self.bias = Vector(weights, biases) if bias else None

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        return ops.matmul(x, self.matrix.packed, self.bias.data if self.bias else None, add_to=add_to)

    def each(self, ops: Operations, x: Tensor) -> tuple[Tensor, ...]:
        """The result of each stacked projection."""
        return self(ops, x).split_with_sizes(self.widths, dim=1)


def table(weights: Weights, name: str, entries: int, width: int, *, also_named: str | None = None) -> Matrix:
    """A vector for each token or position. One for tokens serves as the embedding, as the head, or as both."""
    otherwise = (Part(f"{also_named}.weight", (entries, width)),) if also_named else ()
    return Matrix(weights, [Part(f"{name}.weight", (entries, width), otherwise=otherwise)], width, least_bits=8)
