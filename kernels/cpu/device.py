"""The CPU as a device."""

from collections.abc import Callable, Sequence

from greenroom.kernels.cpu import packing
from greenroom.kernels.cpu import program as launchers
from greenroom.kernels.cpu.memory import HostStore
from greenroom.kernels.cpu.paths import KERNEL_BUILD, choose_path
from greenroom.kernels.cpu.routines import Routines
from greenroom.kernels.device import Device, Picks, Program
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.peers import HOST, Peers
from greenroom.kernels.step import Chunk
from greenroom.messages.model import Precision


class CpuProgram(launchers.Program, Program):
    """The host is the device, so a step is done by the time that it is launched."""

    def prepare(self) -> None:
        """The kernels were compiled when they were installed."""

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        picks = self.run(chunks)
        return lambda: picks


class Cpu(Device):
    name = "cpu"
    store = HostStore()
    place = HOST
    build = KERNEL_BUILD
    precisions = ("bfloat16", "float32")
    quantizations = ("lossless", "int8", "int4")
    widens_float16 = True
    packed_bytes = staticmethod(packing.packed_bytes)
    pack_rows = staticmethod(packing.pack_rows)
    pack_order = staticmethod(packing.pack_order)
    widen_vector = staticmethod(packing.widen_vector)

    def __init__(self) -> None:
        self.path = choose_path()

    def program(
        self, limits: StepLimits, precision: Precision, threads: int, progress: memoryview, peers: Peers | None = None
    ) -> CpuProgram:
        return CpuProgram(self.path, limits, threads, progress, precision, peers)

    def routines(
        self, limits: StepLimits, precision: Precision, threads: int, progress: memoryview, peers: Peers | None = None
    ) -> Routines:
        return Routines(self.path, limits, threads, progress, precision, peers)
