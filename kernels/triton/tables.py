"""The page tables, which stay on the device. A step sends only the entries that its seats don't have yet."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.limits import StepLimits
from greenroom.kernels.step import NO_SEAT, Chunk
from greenroom.kernels.triton.transfers import upload
from greenroom.messages.model import pages_for


def table_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Seats have the odd rows. A chunk with no seat borrows an even one for its step."""
    return [2 * index if chunk.seat == NO_SEAT else 2 * chunk.seat + 1 for index, chunk in enumerate(chunks)]


class Tables:
    def __init__(self, limits: StepLimits, max_chunks: int, device: torch.device) -> None:
        self.row_words = max(2, pages_for(limits.positions))  # A recurrent group's table is a pair of slots.
        self._limits = limits
        self._rows = 2 * max(max_chunks, limits.seats)
        self._device = device
        self._by_group: dict[int, Tensor] = {}

    def of(self, group: int) -> Tensor:
        """The rows, end to end."""
        if group not in self._by_group:
            self._by_group[group] = torch.empty(self._rows * self.row_words, dtype=torch.int32, device=self._device)
        return self._by_group[group]

    def update(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> None:
        """A window's old entries stay as they were, since no kernel reads behind it."""
        slots = [(chunk, row, 0, 2) for chunk, row in zip(chunks, rows, strict=True)]
        pages = [
            (chunk, row, first, stop)
            for chunk, row, _, _ in slots
            if (first := pages_for(chunk.start) * chunk.continues) < (stop := pages_for(chunk.end))
        ]
        for group, table in self._by_group.items():
            kind, window = self._limits.reach_of(group)
            least = pages_for(window) if kind == "cross" else 0  # Even an earlier position sees the whole window.
            places: list[int] = []
            entries: list[int] = []
            for chunk, row, first, stop in slots if kind == "recurrent" else pages:
                news = chunk.pages[group][first : max(stop, least)]
                places += range(row * self.row_words + first, row * self.row_words + first + len(news))
                entries += news
            if places:
                changes = torch.empty((2, len(places)), dtype=torch.int64, device=self._device)
                upload(np.array([places, entries], np.int64), changes.view(-1))
                table.index_copy_(0, changes[0], changes[1].int())
