"""The mover for memory that only the executor can reach, such as a GPU's, or one rank's slice of the pages."""

import torch
from torch import Tensor

from greenroom.actors.runtime.mover import Frames, Mover
from greenroom.messages.model import Pool
from greenroom.messages.plan import Plan


class RankFrames(Frames):
    """One rank's part of each frame, which holds the slices of all in their order."""

    def __init__(self, fd: int, plan: Plan, number: int) -> None:
        super().__init__(fd, plan)
        sizes = [plan.of_rank(rank).unit_bytes for rank in range(number + 1)]
        ends = [sum(size[pool] for size in sizes) for pool in Pool]
        self._parts = [slice(end - own_bytes, end) for end, own_bytes in zip(ends, sizes[-1], strict=True)]

    def view(self, pool: Pool, frame: int) -> memoryview:
        return super().view(pool, frame)[self._parts[pool]]


class DeviceMover(Mover):
    """Its copies take their turn among the steps, and are done when it returns. A device's fault ends the process."""

    def __init__(self, cache: Tensor, frames: Frames, plan: Plan) -> None:
        super().__init__(frames, plan)
        self._cache = cache

    def _to_device(self, extent: slice, frame: memoryview) -> None:
        if frame:  # A stage may have no part in one of the pools.
            self._cache[extent].copy_(torch.frombuffer(frame, dtype=torch.uint8))

    def _from_device(self, extent: slice, frame: memoryview) -> None:
        if frame:
            torch.frombuffer(frame, dtype=torch.uint8).copy_(self._cache[extent])
