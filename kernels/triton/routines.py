"""A program whose parts are launched one by one, with no graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom.kernels import device as devices
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton.inputs import Layout
from greenroom.kernels.triton.program import Program
from greenroom.kernels.triton.recorder import Work
from greenroom.kernels.triton.replay import OneByOne, run_fitted
from greenroom.kernels.triton.sizes import Size


class Routines(Program, devices.Routines):
    def __init__(
        self,
        limits: StepLimits,
        device: torch.device,
        dtype: torch.dtype,
        progress: memoryview,
        peers: Peers | None = None,
    ) -> None:
        super().__init__(limits, device, dtype, progress, peers=peers)
        self.limits, self.place, self.dtype = limits, device, dtype
        self._routines: list[dict[Size, list[Work]]] = []
        self._layout, self._size = Layout([]), self.recorder.sizes[0]

    def cut(self, result: Tensor) -> devices.Routine:
        self._routines.append(launches := dict(self.recorder.launches))
        self.recorder.launches.update({size: [] for size in launches})
        replay = OneByOne(launches, self.place, self._progress)
        rows: Tensor = self.recorder.unleased(result)
        check = self.limits.cut()

        def run() -> Tensor:
            check(self._layout.chunks)
            replay.start(self._size)
            return rows

        return run

    def prepare(self) -> None:
        """Compiles every launch, by running it on a step with no rows."""
        self.adapters.reserve()
        for size in self.recorder.sizes if self.place.type == "cuda" else ():
            self.recorder.inputs.upload(Layout([]), size)
            for launches in self._routines:
                launches[size] = [run_fitted(launch, self._progress) for launch in launches[size]]

    def begin(self, chunks: Sequence[Chunk]) -> None:
        self._layout, self._size = self.upload(chunks)

    def finish(self) -> devices.Picks:
        read = self.sampler.fetch(self._layout)
        self._replay.mark(self._size)()
        return read()
