"""Where each weight lies in the arena, and which of the checkpoint's tensors fill it."""

from abc import ABC, abstractmethod

import msgspec
import torch
from torch import Tensor

from greenroom.kernels.cpu.packing import pack_rows, packed_bytes, widen_vector
from greenroom.kernels.operations import PackedMatrix, WeightFormat

ALIGNMENT_BYTES = 64


class Placement(msgspec.Struct, frozen=True, array_like=True):
    sources: dict[str, tuple[int, ...]]  # The name and shape of each tensor that is stacked here, in order.
    offset_bytes: int
    size_bytes: int


class Weights:
    """A model declares its weights here as it is built. They can be used once `memory` is set."""

    memory: Tensor

    def __init__(self, format: WeightFormat) -> None:
        self.format = format
        self.declared: list[Weight] = []
        self.size_bytes = 0

    def place(self, weight: "Weight", sources: dict[str, tuple[int, ...]], size_bytes: int) -> Placement:
        placement = Placement(sources, self.size_bytes, size_bytes)
        self.size_bytes += size_bytes + -size_bytes % ALIGNMENT_BYTES
        self.declared.append(weight)
        return placement

    def table(self) -> list[Placement]:
        return [weight.placement for weight in self.declared]


class Weight(ABC):
    """A weight format: how much room it needs, and how a checkpoint's rows get there."""

    def __init__(self, weights: Weights, sources: dict[str, tuple[int, ...]], elements: int, dtype: torch.dtype):
        self._weights = weights
        self._dtype = dtype
        self.placement = weights.place(self, sources, elements * dtype.itemsize)

    @property
    def data(self) -> Tensor:
        start = self.placement.offset_bytes
        return self._weights.memory[start : start + self.placement.size_bytes].view(self._dtype)

    @abstractmethod
    def fill(self, rows: Tensor, first_row: int) -> None:
        """Takes some rows of the stacked sources. Several threads may call it at once."""


class Matrix(Weight):
    """One that is `sensitive` costs so much accuracy at 4 bits, for its size, that it never has fewer than 8."""

    def __init__(self, weights: Weights, outputs_by_name: dict[str, int], inputs: int, *, sensitive: bool) -> None:
        self._shape = sum(outputs_by_name.values()), inputs
        self._format: WeightFormat = "int8" if sensitive and weights.format == "int4" else weights.format
        sources: dict[str, tuple[int, ...]] = {name: (outputs, inputs) for name, outputs in outputs_by_name.items()}
        super().__init__(weights, sources, packed_bytes(*self._shape, self._format), torch.uint8)

    @property
    def packed(self) -> PackedMatrix:
        return PackedMatrix(self.data, *self._shape, self._format)

    def fill(self, rows: Tensor, first_row: int) -> None:
        pack_rows(rows, self.packed, first_row)


class Vector(Weight):
    """Norms and biases are small, so they are float32 whatever the model's dtype."""

    def __init__(self, weights: Weights, sizes_by_name: dict[str, int]) -> None:
        sources: dict[str, tuple[int, ...]] = {name: (size,) for name, size in sizes_by_name.items()}
        super().__init__(weights, sources, sum(sizes_by_name.values()), torch.float32)

    def fill(self, rows: Tensor, first_row: int) -> None:
        widen_vector(rows, self.data[first_row : first_row + len(rows)])
