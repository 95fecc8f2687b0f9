"""Work on a client's input in a process of its own, since a thread can't be stopped or held to a size."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event, Thread
from typing import NoReturn

from greenroom.actors.runtime.prctl import signal_when_parent_dies

_TRIES = 3
_MOST_IDLE_S = 10.0
_REASON_BYTES = 4096


class Thwarted(Exception):
    """The work failed through no fault of its input, and may succeed later. The message is for the client."""


def run_apart(work: Callable[[], object], refusal: type[Exception], doing: str, most_s: int, most_bytes: int) -> None:
    """Raises the work's `refusal`, or one that starts with `doing` if it goes over a limit or always crashes.

    Only the input decides what is refused. So the seconds are of CPU time, and a child that dies is tried again.
    """
    for _ in range(_TRIES):
        try:
            status, reason = _try(work, refusal, most_s, most_bytes)
        except OSError as error:
            status, reason = os.EX_TEMPFAIL, _cause(error)
        match status:
            case os.EX_OK:
                return
            case os.EX_DATAERR:
                raise refusal(reason)
            case os.EX_TEMPFAIL:
                raise Thwarted(f"The server has no room for the request just now: {reason}.")
            case _ if status == -signal.SIGXCPU:
                raise refusal(f"{doing} takes more than {most_s} s.")
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        raise Thwarted(f"The process that was reading the request was killed {_TRIES} times.")
    raise refusal(f"{doing} crashes or runs out of memory.")


def _try(work: Callable[[], object], refusal: type[Exception], most_s: int, most_bytes: int) -> tuple[int, str]:
    """The child's exit code, and the reason that it gave."""
    with ExitStack() as stack:
        reading, writing = ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # Another thread's child may hold them too.
        for end in ends:
            stack.callback(os.close, end)
        if not (pid := os.fork()):
            _run_child(work, refusal, most_s, most_bytes, writing)
        (watcher := Thread(target=_kill_once_idle, args=(pid, ended := Event()))).start()
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Its pid stays its own until the watcher has gone.
        ended.set()
        watcher.join()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(BlockingIOError):
            return status, os.read(reading, _REASON_BYTES).decode(errors="ignore")
    return status, ""


def _kill_once_idle(pid: int, ended: Event) -> None:
    """A lock that another thread held at the fork is never released, and a child that wants it uses no more CPU."""
    ticks = 0
    while not ended.wait(_MOST_IDLE_S):
        if ticks == (ticks := _cpu_ticks(pid)):
            os.kill(pid, signal.SIGKILL)


def _cpu_ticks(pid: int) -> int:
    user, system = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]
    return int(user) + int(system)


def _cause(error: OSError) -> str:
    return error.strerror or str(error)


def _run_child(
    work: Callable[[], object], refusal: type[Exception], most_s: int, most_bytes: int, reason_fd: int
) -> NoReturn:
    status = os.EX_SOFTWARE
    try:
        signal_when_parent_dies(signal.SIGKILL)
        signal.signal(signal.SIGXCPU, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A library's complaint would quote the input.
        mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = {resource.RLIMIT_CPU: most_s, resource.RLIMIT_AS: mapped_bytes + most_bytes, resource.RLIMIT_CORE: 0}
        for kind, most in limits.items():
            with suppress(ValueError):  # The operator's own limit is lower.
                resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
        work()
        status = os.EX_OK
    except refusal as error:
        os.write(reason_fd, str(error).encode(errors="replace")[:_REASON_BYTES])
        status = os.EX_DATAERR
    except OSError as error:
        os.write(reason_fd, _cause(error).encode(errors="replace")[:_REASON_BYTES])
        status = os.EX_TEMPFAIL
    finally:
        os._exit(status)
