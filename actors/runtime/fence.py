"""Knowing that a process can write no more, on a GPU either. Its sockets close well before that."""

import ctypes
import os

import anyio

_SYS_PIDFD_OPEN = 434  # On x86-64 and Arm alike.
_POLL_S = 0.01


def open_pidfd(pid: int) -> int:
    """`os.pidfd_open` is missing from any Python that was built against old headers, as conda's are."""
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


async def wait_for_exit(child_pid: int) -> None:
    """Leaves the child for the caller to reap."""
    try:
        pidfd = open_pidfd(child_pid)
    except OSError:  # From an old kernel or a sandbox, or for want of descriptors.
        while not os.waitid(os.P_PID, child_pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # noqa: ASYNC110, ASYNC222
            await anyio.sleep(_POLL_S)
        return
    try:
        await anyio.wait_readable(pidfd)
    finally:
        os.close(pidfd)
