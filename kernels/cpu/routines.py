"""A program whose parts are run one by one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom.kernels import device
from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu.program import Program
from greenroom.kernels.cpu.steps import picks_of
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk
from greenroom.messages.model import Precision


class Routines(Program, device.Routines):
    dtype = torch.float32
    place = torch.device("cpu")

    def __init__(
        self,
        path: str,
        limits: StepLimits,
        threads: int,
        progress: memoryview,
        precision: Precision,
        peers: Peers | None = None,
    ) -> None:
        super().__init__(path, limits, threads, progress, precision, peers)
        self.limits = limits
        self._cut_at = 0
        self._chunks: Sequence[Chunk] = ()
        self._step = _native.OpenStep([])

    def cut(self, result: Tensor) -> device.Routine:
        operations, interludes = range(self._cut_at, self._native.size()), self._recorder.interludes
        self._cut_at, self._recorder.interludes = operations.stop, []
        result, check = self._recorder.buffers.unleased(result), self.limits.cut()

        def run() -> Tensor:
            check(self._chunks)
            self._recorder.replay(self._step, operations, interludes)
            return result

        return run

    def prepare(self) -> None:
        """The kernels were compiled when they were installed."""

    def begin(self, chunks: Sequence[Chunk]) -> None:
        self._chunks, self._step = chunks, self._open(chunks)

    def finish(self) -> device.Picks:
        return picks_of(self._chunks, self._step.outcomes())
