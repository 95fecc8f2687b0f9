"""Work on a client's input in a process of its own, since a thread can't be stopped or held to a size."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from greenroom.actors.runtime.prctl import signal_when_parent_dies

_PATIENCE_S = 300
_REASON_BYTES = 4096


def run_apart(work: Callable[[], object], refusal: type[Exception], doing: str, most_s: int, most_bytes: int) -> None:
    """Raises the work's `refusal`, or one that starts with `doing` if it crashes or goes over a limit.

    The seconds are of CPU time, so that load doesn't decide what is refused.
    """
    reading, writing = os.pipe()
    try:
        if not (pid := os.fork()):
            _run_child(work, refusal, most_s, most_bytes, writing)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.set_blocking(reading, False)  # Another thread's child may hold the other end too.
        with suppress(BlockingIOError):
            raise refusal(os.read(reading, _REASON_BYTES).decode(errors="ignore"))
    finally:
        os.close(reading)
        os.close(writing)
    if status in (-signal.SIGKILL, -signal.SIGALRM):
        raise refusal(f"{doing} takes more than {most_s} s.")
    if status:
        raise refusal(f"{doing} crashes or runs out of memory.")


def _run_child(
    work: Callable[[], object], refusal: type[Exception], most_s: int, most_bytes: int, reason_fd: int
) -> NoReturn:
    status = 1
    try:
        signal_when_parent_dies(signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A library's complaint would quote the input.
        mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = {resource.RLIMIT_CPU: most_s, resource.RLIMIT_AS: mapped_bytes + most_bytes, resource.RLIMIT_CORE: 0}
        for kind, most in limits.items():
            with suppress(ValueError):  # The operator's own limit is lower.
                resource.setrlimit(kind, (most, most))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE_S)  # A lock that another thread held at the fork is never released.
        work()
        status = 0
    except refusal as error:
        os.write(reason_fd, str(error).encode(errors="replace")[:_REASON_BYTES])
    finally:
        os._exit(status)
