"""The Triton kernels as a device: on CUDA, on ROCm, or in Triton's interpreter over the host's memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import torch
import triton
from torch import Tensor

from greenroom.kernels.cpu.memory import HostStore
from greenroom.kernels.device import Device, DeviceError, Picks, Store
from greenroom.kernels.gpu.driver import Driver
from greenroom.kernels.gpu.memory import GpuStore
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton import packing
from greenroom.kernels.triton.chips import INTERPRETED, chip_of
from greenroom.kernels.triton.program import Program
from greenroom.kernels.triton.routines import Routines
from greenroom.messages.model import Precision

_OLDEST_CAPABILITY = (8, 0)  # The first with bfloat16.


class GpuProgram(Program):
    """After any failure but a bad chunk, nothing is known of what the device holds or will run."""

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        with _failing_the_device():
            return _failing_the_device()(super().launch(chunks))


class GpuRoutines(Routines):
    def begin(self, chunks: Sequence[Chunk]) -> None:
        with _failing_the_device():
            super().begin(chunks)

    def finish(self) -> Picks:
        with _failing_the_device():
            return super().finish()


class Gpu(Device):
    """Making one initializes the GPU, after which the process must not fork."""

    name = "cuda"
    quantizations = ("int8", "int4")
    packed_bytes = staticmethod(packing.packed_bytes)
    pack_rows = staticmethod(packing.pack_rows)
    pack_order = staticmethod(packing.pack_order)

    def __init__(self) -> None:
        self.place = torch.device("cpu") if INTERPRETED else _first_gpu()
        product = "" if INTERPRETED else torch.cuda.get_device_name()
        self.store = open_store()
        # A fingerprint can't hold a dot, which separates the parts of an event's id.
        self.path = f"{chip_of(self.place).name}-triton{re.sub(r'[^0-9a-z]', '_', triton.__version__)}"
        sources = sorted(Path(packing.__file__).parent.rglob("*.py"))
        self.build = sha256(b"".join([product.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
        self.precisions = ("float16", "float32") if INTERPRETED else ("bfloat16", "float16", "float32")

    def widen_vector(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source)

    def program(
        self, limits: StepLimits, precision: Precision, threads: int, progress: memoryview, peers: Peers | None = None
    ) -> GpuProgram:
        return GpuProgram(limits, self.place, packing.dtype_of(precision), progress, peers=peers)

    def routines(
        self, limits: StepLimits, precision: Precision, threads: int, progress: memoryview, peers: Peers | None = None
    ) -> GpuRoutines:
        return GpuRoutines(limits, self.place, packing.dtype_of(precision), progress, peers=peers)


def open_store() -> Store:
    return HostStore() if INTERPRETED else GpuStore(None if torch.version.hip else Driver())


def _first_gpu() -> torch.device:
    if not torch.version.hip and (capability := torch.cuda.get_device_capability()) < _OLDEST_CAPABILITY:
        found, oldest = (".".join(map(str, numbers)) for numbers in (capability, _OLDEST_CAPABILITY))
        raise ValueError(f"this GPU has compute capability {found}, and the kernels need {oldest}: use --device cpu")
    torch.cuda.synchronize()  # This makes the context, which memory is mapped into.
    return torch.device("cuda", 0)


@contextmanager
def _failing_the_device() -> Iterator[None]:
    try:
        yield
    except (ValueError, DeviceError):
        raise
    except Exception as error:
        raise DeviceError(str(error).strip().partition("\n")[0]) from error
