"""A child process that has a link to its parent, and dies with it."""

import os
import signal
import sys

from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.prctl import signal_when_parent_dies


def spawn(module: str, *, quiet: bool = False) -> tuple[int, Link]:
    """It dies with the thread that calls this. It has a session of its own, so no signal to a group reaches it."""
    link, theirs = Link.pair()
    silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2) if quiet]
    with theirs:
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", f"{__package__}.{module}", str(theirs.fileno()), str(os.getpid())],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), theirs.fileno()), *silence],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD),
        )
    return pid, link


def link_to_parent() -> Link:
    """The child's half of `spawn`."""
    link_fd, parent_pid = map(int, sys.argv[1:])
    signal_when_parent_dies(signal.SIGKILL)
    if os.getppid() != parent_pid:
        sys.exit()
    os.set_inheritable(link_fd, False)
    return Link.inherit(link_fd)
