"""The adapters that a runner's steps can use."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from greenroom.kernels.operations.adapters import AdapterSlots, PackedAdapter, Patch
from greenroom.kernels.step import NO_ADAPTER, Chunk
from greenroom.models.adapters.peft import Change, read_adapter
from greenroom.models.adapters.targets import Targets
from greenroom.models.errors import AdapterError
from greenroom.models.weights import Weights


class Resident:
    def __init__(self, weights: Weights, slots: AdapterSlots) -> None:
        self._weights = weights
        self._slots = slots
        self._usable = {NO_ADAPTER}

    def read(self, folder: Path) -> PackedAdapter:
        """The slow part, for a folder that passed `check_adapter`. Any thread may call it. Raises `ModelError`."""
        changes = read_adapter(folder, self._targets.linears).changes
        try:
            return self._slots.pack([x for change in changes for x in self._patches(change)], self._weights.precision)
        except ValueError as error:
            raise AdapterError(f"the adapter can't run on {self._weights.device.path}: {error}") from None

    def place(self, slot: int, adapter: PackedAdapter | None) -> None:
        """The quick part, which is called between launches. None empties the slot."""
        self._slots.place(slot, adapter)
        (self._usable.discard if adapter is None else self._usable.add)(slot)

    def check(self, chunks: Sequence[Chunk]) -> None:
        if empty := {chunk.adapter for chunk in chunks} - self._usable:
            raise ValueError(f"slot {min(empty)} holds no adapter")

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._weights)

    def _patches(self, change: Change) -> Iterator[Patch]:
        experts = range(change.layer.experts) if change.layer.is_fused else [change.expert]
        if not any(target.matrix.rows for expert in experts for target in self._targets.of(change.layer, expert)):
            return
        largest = torch.finfo(getattr(torch, self._weights.precision)).max
        for expert, *factors in change.factors():
            if not all(np.abs(factor).max() <= largest for factor in factors):
                raise AdapterError(f"the factors for {change.layer.name} are not finite in {self._weights.precision}")
            # numpy copies, as torch would start threads that spin beside the kernels'.
            down, up = (torch.from_numpy(np.ascontiguousarray(factor)) for factor in factors)
            for target in self._targets.of(change.layer, expert):
                yield from target.patches(down, up, change.scale)
