"""Files in memory. A Python that was built against old headers, as conda's are, has none of this itself."""

import ctypes
import fcntl
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_WRITE = 2, 4, 8
_libc = ctypes.CDLL(None, use_errno=True)


def create_memfd(name: str, size_bytes: int = 0) -> int:
    fd: int = _libc.memfd_create(f"greenroom-{name}".encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, size_bytes)
    return fd


def seal_memfd(fd: int) -> None:
    """From now on the kernel lets no process write this memory or change its size."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_WRITE | _F_SEAL_SHRINK | _F_SEAL_GROW)
