"""Copies between the host and the device that don't make the host wait.

torch's allocator of pinned memory holds a block back until the copies that use it are done, so any number of steps may
be in flight.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[np.generic], target: Tensor) -> None:
    """Fills the start of a flat tensor."""
    source = torch.from_numpy(values.reshape(-1))
    target[: len(source)].copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def download(source: Tensor) -> Tensor:
    """The result may be read once the work that is queued so far is done."""
    return torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda).copy_(source, non_blocking=True)
