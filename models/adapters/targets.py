"""The matrices that an adapter may change, found from the names of the tensors that fill them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.operations.adapters import Patch
from greenroom.messages.linears import LinearLayer
from greenroom.models.adapters.peft import without_expert
from greenroom.models.layers.latent import HeadMatrices
from greenroom.models.parts import Part
from greenroom.models.weights import Matrix, Weights

_POOLED = "with --data-parallel-size and --enable-expert-parallel, the experts serve other replicas' requests too"


class Target(NamedTuple):
    """The rows of a matrix that one of the checkpoint's projections fills."""

    matrix: Matrix
    part: Part
    first_row: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The projection's outputs and inputs."""
        if isinstance(self.matrix, HeadMatrices):
            return self.part.shape
        return self.part.count_rows(self.matrix.row_elements), self.matrix.row_elements

    def patches(self, down: Tensor, up: Tensor, scale: float) -> Iterator[Patch]:
        """The factors are the projection's, so they are rearranged as its weight was, and cut as it is."""
        if isinstance(self.matrix, HeadMatrices):
            pieces = list(self.matrix.split_factors(down, up))
        else:
            layout = self.part.layout
            pieces = [(self.first_row, down, up[layout.order(len(up))] if layout and layout.reorder else up)]
        for first_row, own_down, own_up in pieces:
            if kept := list(self.matrix.kept(first_row, len(own_up))):
                rows = torch.from_numpy(np.concatenate([own_up.numpy()[run] for run, _ in kept]))
                yield Patch(self.matrix.packed, own_down.contiguous(), rows.contiguous(), scale, kept[0][1])


class Targets:
    def __init__(self, weights: Weights) -> None:
        self._by_name: dict[tuple[str, int | None], list[Target]] = {}
        layers: dict[str, LinearLayer] = {}
        matrices = (weight for weight in weights.declared if isinstance(weight, Matrix))
        for target in (target for matrix in matrices for target in _targets(matrix, matrix.parts)):
            name, expert = without_expert(target.part.name.removesuffix(".weight"))
            expert = target.part.index if expert is None else expert
            self._by_name.setdefault((name, expert), []).append(target)
            outputs, inputs = map(int, target.shape)
            experts = 0 if expert is None else expert + 1  # The last counts.
            refusal = _POOLED if experts and weights.share.layout.replicas > 1 else ""
            layers[name] = LinearLayer(name, outputs, inputs, experts, refusal)
        self.linears = tuple(layers.values())

    def of(self, layer: LinearLayer, expert: int | None) -> list[Target]:
        return self._by_name[layer.name, expert]


def describe(weights: Weights) -> tuple[LinearLayer, ...]:
    return Targets(weights).linears


def _targets(matrix: Matrix, parts: Iterable[Part], first_row: int = 0) -> Iterator[Target]:
    """Under every spelling, since an adapter's names needn't be those of the checkpoint that is served."""
    for part in parts:
        if isinstance(matrix, HeadMatrices) or (part.layout and len(part.selected_shape) == 2):
            yield Target(matrix, part, first_row)
        yield from _targets(matrix, part.otherwise, first_row)
        first_row += part.count_rows(matrix.row_elements)
