"""Memory for the activations of a recorded program."""

import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from greenroom.kernels.cpu.memory import private_memory


class Buffers:
    """Reuses a buffer once no tensor refers to it, so that all the layers share a few.

    A tensor that has died can't appear in a later operation, and operations are replayed in the order of recording.
    """

    def __init__(self) -> None:
        self._free: defaultdict[tuple[int, int], list[mmap.mmap]] = defaultdict(list)
        self._by_address: dict[int, mmap.mmap] = {}

    def take(self, rows: int, width: int) -> Tensor:
        free = self._free[rows, width]
        buffer = free.pop() if free else private_memory(rows * width * torch.float32.itemsize)
        lease = memoryview(buffer)  # Lives as long as the tensor's storage, and so as long as any view of it.
        weakref.finalize(lease, free.append, buffer)
        tensor = torch.frombuffer(lease, dtype=torch.float32).view(rows, width)
        self._by_address[tensor.data_ptr()] = buffer
        return tensor

    def unleased(self, x: Tensor) -> Tensor:
        """The same elements, as a tensor that doesn't hold up their reuse."""
        buffer = self._by_address.get(x.untyped_storage().data_ptr())
        if buffer is None:
            return x
        return torch.frombuffer(buffer, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
