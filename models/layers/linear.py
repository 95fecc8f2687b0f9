"""Projections and embeddings."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.parts import Layout, Part, View, transposed
from greenroom.models.share import Cut
from greenroom.models.weights import LeastBits, Matrix, Vector, Weights


class Projection(NamedTuple):
    matrix: Part
    bias: Part


class Matmul:
    """Projections that are stacked in one matrix."""

    def __init__(
        self,
        weights: Weights,
        stack: Sequence[Projection],
        inputs: int,
        *,
        bias: bool,
        least_bits: LeastBits,
        cut: Cut | None = None,
    ) -> None:
        self.matrix = Matrix(weights, [x.matrix for x in stack], inputs, least_bits=least_bits, cut=cut)
        self.bias = Vector(weights, [x.bias for x in stack], cut=cut) if bias else None

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        return ops.matmul(x, self.matrix.packed, self.bias.data if self.bias else None, add_to=add_to)


class Linear:
    """One projection, or several of the same input, stacked so that they are a single matmul.

    Where a checkpoint has quantized them in different ways, there is a matmul for each run of like ones.

    `widths` is how `each` cuts the result, if not by name. `reorder` permutes a projection's outputs while loading.
    `otherwise` is the projections that a checkpoint may have in place of a single fused one with no bias.

    Of a width that is a `Cut`, a slice holds and returns only its own part. A projection that is `spread` is cut too,
    but its result is gathered. One whose `inputs` are a `Cut` takes each slice's part of them, and is spread.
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
        otherwise: Mapping[str, int] | None = None,
        spread: bool = False,
    ) -> None:
        projections = []
        apart = tuple(Part(f"{name}.weight", (outputs, inputs)) for name, outputs in (otherwise or {}).items())
        for name, outputs in outputs_by_name.items():
            order = (reorder or {}).get(name)
            shape = (inputs, outputs) if stored_transposed else (outputs, inputs)
            view = Layout(order, stored_transposed) if order else transposed if stored_transposed else None
            matrix = Part(f"{name}.weight", shape, view=view, otherwise=apart)
            projections.append(Projection(matrix, Part(f"{name}.bias", (outputs,), view=order)))
        cuts = [Cut.of(width) for width in widths or outputs_by_name.values()]
        self._inputs, self._spread = Cut.of(inputs), None
        if spread or not self._inputs.is_whole:
            [outputs] = cuts
            cuts = [outputs := weights.share.cut(outputs, "hidden columns")]
            self._spread = None if outputs.is_whole else outputs.widths
        self.widths = [cut.held for cut in cuts]
        self.matmuls: list[Matmul] = []
        for _, alike in groupby(projections, lambda x: weights.codings.get(x.matrix.name)):
            stack = list(alike)
            count = _filling(cuts, sum(x.bias.shape[0] for x in stack))
            cut, cuts = Cut.joined(cuts[:count]), cuts[count:]
            self.matmuls.append(Matmul(weights, stack, inputs, bias=bias, least_bits=least_bits, cut=cut))

    @property
    def matrix(self) -> Matrix:
        [matmul] = self.matmuls
        return matmul.matrix

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        """For a single projection."""
        [matmul] = self.matmuls
        if self._spread is None:
            return matmul(ops, x, add_to=add_to)
        own = None if add_to is None else ops.ranks.own(add_to, self._spread)
        own = matmul(ops, ops.ranks.gather(x, self._inputs.widths), add_to=own)
        return ops.ranks.gather(own, self._spread, into=add_to)

    def each(self, ops: Operations, x: Tensor) -> tuple[Tensor, ...]:
        """The result of each stacked projection. No width runs from one projection into the next."""
        results: list[Tensor] = []
        for matmul in self.matmuls:
            widths = self.widths[len(results) :]
            results += matmul(ops, x).split_with_sizes(widths[: _filling(widths, matmul.matrix.rows)], dim=1)
        return tuple(results)


def _filling(widths: Sequence[int], outputs: int) -> int:
    """How many of the first widths add up to these outputs."""
    return list(accumulate(widths)).index(outputs) + 1


def table(weights: Weights, name: str, entries: int, width: int, *, also_named: str | None = None) -> Matrix:
    """A vector for each token or position. One for tokens serves as the embedding, as the head, or as both."""
    otherwise = (Part(f"{also_named}.weight", (entries, width)),) if also_named else ()
    part = Part(f"{name}.weight", (entries, width), otherwise=otherwise)
    return Matrix(weights, [part], width, least_bits=8, cut=entries)


def look_up(ops: Operations, embedding: Matrix, scale: float = 1.0) -> Tensor:
    """Each token's row, from the slice that has it."""
    return ops.ranks.embed(embedding.packed, embedding.cut.widths, scale)
