"""Where each weight lies in the arena, and which of the checkpoint's tensors fill it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec
import torch
from torch import Tensor

from greenroom.kernels.device import Device
from greenroom.kernels.operations import PackedMatrix, WeightFormat
from greenroom.kernels.operations.codes import CodedRows
from greenroom.messages.model import Precision, Quantization
from greenroom.models.errors import ModelError
from greenroom.models.parts import Part
from greenroom.models.quantized.codings import Codings
from greenroom.models.share import Cut, Share

ALIGNMENT_BYTES = 64

LeastBits = Literal[4, 8, 16]


class Placement(msgspec.Struct, frozen=True, array_like=True):
    sources: tuple[str, ...]  # The name of each tensor that is stacked here, in order.
    shape: tuple[int, int]
    offset_bytes: int
    size_bytes: int


class Weights:
    """A model declares its weights here as it is built, and they lie in that order, each aligned.

    They can be used once `memory` is set.
    """

    memory: Tensor

    def __init__(
        self,
        precision: Precision,
        quantization: Quantization | None,
        device: Device,
        codings: Codings | None = None,
        share: Share | None = None,
    ) -> None:
        self.share = share or Share()
        self.device = device
        self.precision = precision
        self.quantization = quantization
        self.codings = codings or {}
        self.declared: list[Weight] = []
        self.size_bytes = 0

    def format(self, part: Part, least_bits: LeastBits) -> WeightFormat:
        held = self.codings.get(part.name)
        if held and (least_bits < 16 or held.format == "float16"):
            return held.format
        if self.quantization is None or least_bits == 16:
            return self.precision
        return "int8" if (least_bits, self.quantization) == (8, "int4") else self.quantization

    def place(self, weight: "Weight", size_bytes: int) -> Placement:
        names = tuple(part.name for part in weight.parts)
        placement = Placement(names, (weight.rows, weight.row_elements), self.size_bytes, size_bytes)
        self.size_bytes += size_bytes + -size_bytes % ALIGNMENT_BYTES
        self.declared.append(weight)
        return placement

    def table(self) -> list[Placement]:
        return [weight.placement for weight in self.declared]


class Weight(ABC):
    """A weight format: how much room it needs, and how a checkpoint's rows get there.

    `cut` says which rows of the stacked parts this rank keeps. `rows` counts only those.
    """

    def __init__(self, weights: Weights, parts: Sequence[Part], row_elements: int, cut: int | None = None) -> None:
        self._weights = weights
        self.parts = tuple(parts)
        self.row_elements = int(row_elements)
        whole_rows = sum(part.count_rows(row_elements) for part in parts)
        assert cut in (None, whole_rows), f"the cut of {parts[0].name} is not of its {whole_rows} rows"
        self.cut = Cut.of(int(whole_rows) if cut is None else cut)
        self._runs = self.cut.runs if weights.share.holds else ()
        self.rows = sum(map(len, self._runs))
        self.placement = weights.place(self, self._size_bytes() if self.rows else 0)

    @property
    def raw(self) -> Tensor:
        start = self.placement.offset_bytes
        return self._weights.memory[start : start + self.placement.size_bytes]

    def kept(self, first_row: int, count: int) -> Iterator[tuple[slice, int]]:
        """Among these rows of the stacked parts: each run that is kept, counted from the first, and its place."""
        place = 0
        for run in self._runs:
            start, stop = max(run.start, first_row), min(run.stop, first_row + count)
            if start < stop:
                yield slice(start - first_row, stop - first_row), place + start - run.start
            place += len(run)

    @abstractmethod
    def _size_bytes(self) -> int: ...

    def viewable(self, stored: Tensor) -> Tensor:
        """What a part's view is given."""
        return stored

    @abstractmethod
    def fill(self, rows: Tensor, first_row: int) -> None:
        """Takes some of the rows that are kept, as [row, element]. Several threads may call it at once."""


class Matrix(Weight):
    """`least_bits` limits quantization, for a matrix that would lose too much accuracy for the bytes saved."""

    def __init__(
        self, weights: Weights, parts: Sequence[Part], inputs: int, *, least_bits: LeastBits = 4, cut: int | None = None
    ) -> None:
        self.format = weights.format(parts[0], least_bits)
        super().__init__(weights, parts, inputs, cut)

    @property
    def packed(self) -> PackedMatrix:
        return PackedMatrix(self.raw, self.rows, self.row_elements, self.format)

    def _size_bytes(self) -> int:
        with self._naming_faults():
            return self._weights.device.packed_bytes(self.rows, self.row_elements, self.format)

    def fill(self, rows: Tensor | CodedRows, first_row: int) -> None:
        with self._naming_faults():
            self._weights.device.pack_rows(rows, self.packed, first_row)

    def fill_order(self, order: Tensor) -> None:
        with self._naming_faults():
            self._weights.device.pack_order(order, self.packed)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ModelError(f"{self.parts[0].name} can't be packed as {self.format}: {error}") from None


class WholeCopy(Matrix):
    """All of a table that a drafter's target has only a slice of. It is filled from the target's checkpoint."""

    def __init__(self, weights: Weights, sliced: Matrix) -> None:
        self.format = sliced.format
        Weight.__init__(self, weights, sliced.parts, sliced.row_elements)


class Vector(Weight):
    """Parts of any shape, flattened. Norms and biases are small, so they are float32 whatever the model's dtype."""

    def __init__(self, weights: Weights, parts: Sequence[Part], *, cut: int | None = None) -> None:
        super().__init__(weights, parts, 1, cut)

    @property
    def data(self) -> Tensor:
        return self.raw.view(torch.float32)

    def _size_bytes(self) -> int:
        return self.rows * torch.float32.itemsize

    def viewable(self, stored: Tensor) -> Tensor:
        return stored.float()

    def fill(self, rows: Tensor, first_row: int) -> None:
        self._weights.device.widen_vector(rows.view(-1), self.data[first_row : first_row + len(rows)])
