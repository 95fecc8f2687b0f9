"""The CPU as a device."""

from collections.abc import Callable, Sequence

from greenroom.kernels.cpu import packing
from greenroom.kernels.cpu.memory import SharedMemory
from greenroom.kernels.cpu.paths import KERNEL_BUILD, choose_path
from greenroom.kernels.cpu.program import Program
from greenroom.kernels.device import Device, Picks
from greenroom.kernels.step import Chunk, StepLimits


class CpuProgram(Program):
    """The host is the device, so a step is done by the time that it is launched."""

    def prepare(self) -> None:
        """The kernels were compiled when they were installed."""

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        picks = self.run(chunks)
        return lambda: picks


class Cpu(Device):
    build = KERNEL_BUILD
    precisions = ("bfloat16", "float32")
    packed_bytes = staticmethod(packing.packed_bytes)
    pack_rows = staticmethod(packing.pack_rows)
    widen_vector = staticmethod(packing.widen_vector)

    def __init__(self) -> None:
        self.path = choose_path()

    def map(self, fd: int, size_bytes: int, *, writable: bool) -> SharedMemory:
        return SharedMemory(fd, size_bytes, writable=writable)

    def program(self, limits: StepLimits, threads: int, progress: memoryview) -> CpuProgram:
        return CpuProgram(self.path, limits, threads, progress)
