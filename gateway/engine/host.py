"""The process that supervises a private server, for as long as the program that started it lives.

python -m greenroom.gateway.engine.host GATEWAY CHANNEL_FD OWNER_PID

The owner sends the options as a line of JSON, and gets a Report back as another.
"""

import select
import signal
import socket
import sys
import threading
from contextlib import suppress

import msgspec

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.fence import open_pidfd
from greenroom.actors.runtime.supervisor.main import supervise
from greenroom.gateway.engine.private import Report
from greenroom.messages.config import Options
from greenroom.messages.control import Bill, Loaded, Loading
from greenroom.messages.plan import Plan
from greenroom.models.errors import ModelError


class Reporter:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._plan: Plan | None = None

    def loading(self, model: str, news: Loading | Loaded) -> None:
        if isinstance(news, Loaded):
            self._plan = news.plan

    def ready(self, url: str, bill: Bill) -> None:
        self.send(Report(self._plan, url.removeprefix("unix:")))

    def send(self, report: Report) -> None:
        with suppress(ConnectionError):
            self._channel.sendall(msgspec.json.encode(report) + b"\n")


def host(gateway: str, channel: socket.socket, owner_pid: int) -> None:
    channel.set_inheritable(False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The owner may have been ignoring it, or blocking it.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with channel.makefile("rb") as lines:
        line = lines.readline()
    if not line.endswith(b"\n"):
        return
    options = msgspec.structs.replace(msgspec.json.decode(line, type=Options), shutdown_timeout=0.0)
    threading.Thread(target=_stop_with_owner, args=(channel, owner_pid), daemon=True).start()
    reporter = Reporter(channel)
    try:
        supervise([options], reporter, gateway)
    except (StartError, ModelError) as error:
        reporter.send(Report(problem=str(error)))


def _stop_with_owner(channel: socket.socket, owner_pid: int) -> None:
    """The channel alone would stay open in the owner's forks, and a parent-death signal comes when a thread ends."""
    with suppress(ProcessLookupError):
        watch = select.poll()
        for fd in (channel.fileno(), open_pidfd(owner_pid)):
            watch.register(fd, select.POLLIN)
        watch.poll()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    host(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
