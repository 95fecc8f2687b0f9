"""Weights and KV pages, in memory that belongs to descriptors and so outlives any executor."""

import fcntl
import os
from typing import NamedTuple, Self


class Arena(NamedTuple):
    weights_fd: int
    kv_fd: int

    @classmethod
    def create(cls) -> Self:
        flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
        return cls(os.memfd_create("greenroom-weights", flags), os.memfd_create("greenroom-kv", flags))


def seal(fd: int) -> None:
    """From now on the kernel lets no process write this memory or change its size."""
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
