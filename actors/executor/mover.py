"""The mover for memory that only the executor can reach, such as a GPU's."""

import torch
from torch import Tensor

from greenroom.actors.runtime.mover import Frames, Mover
from greenroom.messages.config import Plan


class DeviceMover(Mover):
    """Its copies take their turn among the steps, and are done when it returns. A device's fault ends the process."""

    def __init__(self, cache: Tensor, frames: Frames, plan: Plan) -> None:
        super().__init__(frames, plan)
        self._cache = cache

    def _to_device(self, extent: slice, frame: memoryview) -> None:
        self._cache[extent].copy_(torch.frombuffer(frame, dtype=torch.uint8))

    def _from_device(self, extent: slice, frame: memoryview) -> None:
        torch.frombuffer(frame, dtype=torch.uint8).copy_(self._cache[extent])
