"""Catches what the server's processes write past the log: a library's print, a C++ warning, a segfault's traceback."""

import atexit
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from greenroom.actors.runtime.threads import start_deaf_thread

_CREDENTIALS = struct.Struct("iII")  # A pid, a user and a group.
_GATHERING_S = 0.1  # A traceback comes in many writes, and should be one record.
_MOST_BYTES = 16 << 10
_LAST_WORDS_S = 1.0

Note = Callable[[str, int, str], None]  # Takes the text, and the pid and name of the process that wrote it.


@dataclass
class _Passage:
    process: str
    due_s: float
    data: bytearray = field(default_factory=bytearray)


def catch_output(note: Note) -> None:
    """Takes stdout and stderr, for this process and those that it starts. Unlike a pipe, a socket tells who wrote."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.dup2(theirs.fileno(), stream.fileno())
    reader = start_deaf_thread(lambda: _read(ours, note))

    @atexit.register
    def finish() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        theirs.shutdown(socket.SHUT_WR)
        reader.join(_LAST_WORDS_S)


def _read(channel: socket.socket, note: Note) -> None:
    passages: dict[int, _Passage] = {}
    ended = False
    while not ended:
        if select.select([channel], [], [], _GATHERING_S if passages else None)[0]:  # Not poll: see `Outlet`.
            data, controls, *_ = channel.recvmsg(_MOST_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
            if not (ended := not data):
                pid = _CREDENTIALS.unpack(controls[0][2])[0] if controls else 0
                if pid not in passages:
                    passages[pid] = _Passage(_name_of(pid), time.monotonic() + _GATHERING_S)
                passages[pid].data += data
        for pid, passage in list(passages.items()):
            if ended or len(passage.data) >= _MOST_BYTES or time.monotonic() >= passage.due_s:
                del passages[pid]
                if text := passage.data.decode(errors="replace").strip():
                    note(text, pid, passage.process)


def _name_of(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return ""
