"""A server's private folder of sockets, and how a debug command finds it from the port alone."""

import fcntl
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenroom.actors.runtime.link import Link

_CONTROL = "control"
_LONGEST_PARENT_BYTES = 60  # A socket's path holds 107, and what goes below the parent needs the rest.


@contextmanager
def run_folder(port: int) -> Iterator[tuple[Path, socket.socket]]:
    """Makes the folder, which only its owner can enter, and the control socket in it."""
    for stale in _folders("*"):
        _remove_if_abandoned(stale)
    folder = Path(tempfile.mkdtemp(prefix=f"greenroom-{port}-", dir=_parents()[0]))
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Also tells systemd-tmpfiles to leave the folder alone.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
            control.bind(str(folder / _CONTROL))
            (folder / _CONTROL).chmod(0o600)
            control.listen()
            yield folder, control
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def address_of(folder: Path, name: int | str) -> str:
    return f"ipc://{folder}/{name}"


def find_servers(port: int) -> list[tuple[Path, Link]]:
    """Connects to each of this user's servers on that port. Servers on different addresses may share one."""
    found = []
    for folder in _folders(port):
        with suppress(OSError):
            found.append((folder, call_supervisor(folder)))
    return found


def call_supervisor(folder: Path, *, patient: bool = True) -> Link:
    """An event loop can't be `patient`. It gets BlockingIOError if the supervisor's backlog is full."""
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    channel.setblocking(patient)
    try:
        channel.connect(str(folder / _CONTROL))
    except OSError:
        channel.close()
        raise
    return Link(channel)


def _parents() -> list[Path]:
    candidates = dict.fromkeys((tempfile.gettempdir(), "/tmp"))
    return [Path(parent) for parent in candidates if len(os.fsencode(parent)) <= _LONGEST_PARENT_BYTES]


def _folders(port: int | str) -> Iterator[Path]:
    """Anyone can make a folder with such a name, so only this user's own count."""
    for parent in _parents():
        for folder in parent.glob(f"greenroom-{port}-????????"):
            with suppress(OSError):
                status = folder.lstat()
                if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and (folder / _CONTROL).is_socket():
                    yield folder


def _remove_if_abandoned(folder: Path) -> None:
    """A server whose every process was killed at once leaves its folder, unlocked."""
    with suppress(OSError):
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(lock)
