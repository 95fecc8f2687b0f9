"""Memory for the activations of a recorded program."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack


class Buffers:
    """Reuses a buffer once no tensor refers to it, so that all the layers share a few.

    A tensor that has died can't appear in a later operation, and launches are replayed in the order of recording.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: defaultdict[tuple[tuple[int, ...], torch.dtype], list[Tensor]] = defaultdict(list)
        self._by_address: dict[int, Tensor] = {}

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        free = self._free[shape, dtype]
        buffer = free.pop() if free else torch.empty(shape, dtype=dtype, device=self._device)
        self._by_address[buffer.data_ptr()] = buffer
        lease = from_dlpack(buffer)  # The same memory under a storage of its own, which dies with its last view.
        weakref.finalize(lease.untyped_storage(), free.append, buffer)
        return lease

    def unleased(self, x: Tensor) -> Tensor:
        """The same elements, as a tensor that a launch can keep without holding up their reuse."""
        buffer = self._by_address.get(x.untyped_storage().data_ptr())
        return x if buffer is None else buffer.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
