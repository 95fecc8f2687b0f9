"""A GPU's memory as tensors."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from greenroom.kernels.device import Gauge, Memory, Store
from greenroom.kernels.gpu.driver import Driver


class GpuMemory(Memory):
    def __init__(self, tensor: Tensor, unmap: Callable[[], None] = lambda: None) -> None:
        self.tensor = tensor
        self._unmap = unmap

    def commit(self, threads: int, on_progress: Callable[[float], None]) -> None:
        self.tensor.zero_()
        on_progress(1.0)

    def warm_up(self) -> None:
        """A GPU has its page tables from the moment that it maps."""

    def will_write(self, offset_bytes: int, size_bytes: int) -> None:
        """All of it was committed when it was made."""

    def close(self) -> None:
        torch.cuda.synchronize()
        self._unmap()


class GpuStore(Store):
    """With no driver, as on ROCm, there is only memory that goes with its process."""

    def __init__(self, driver: Driver | None) -> None:
        self.lasting = driver is not None and driver.has_descriptors()
        self._driver = driver

    def gauge(self) -> Gauge:
        torch.cuda.synchronize()
        return Gauge(*torch.cuda.mem_get_info())

    def allocate(self, size_bytes: int) -> GpuMemory:
        torch.cuda.empty_cache()  # The gauge wouldn't see what later reused the scratch memory of packing weights.
        return GpuMemory(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))

    def create(self, name: str, size_bytes: int) -> int:
        assert self._driver
        return self._driver.create(size_bytes)

    def seal(self, fd: int) -> None:
        """The driver has no seals. It is each process's read-only mapping that makes a stray write fault."""

    def map(self, fd: int, size_bytes: int, *, writable: bool) -> GpuMemory:
        driver = self._driver
        assert driver
        address = driver.map(fd, size_bytes, writable=writable)
        return GpuMemory(_tensor_at(address, size_bytes), lambda: driver.unmap(address, size_bytes))


def _tensor_at(address: int, size_bytes: int) -> Tensor:
    """torch neither copies nor frees it. It refuses memory that is said to be read-only, so that is left unsaid."""
    interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
