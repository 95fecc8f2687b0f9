"""A server that one program starts for itself. It listens on a unix socket, and ends when that program does."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import msgspec

from greenroom.gateway.engine.errors import EngineError
from greenroom.messages.config import Options
from greenroom.messages.plan import Plan

_HOST = "greenroom.gateway.engine.host"
_STOP_TIMEOUT_S = 30.0


class Report(msgspec.Struct):
    """Host to owner, once: it is ready, or it never will be."""

    plan: Plan | None = None
    socket_path: str = ""
    problem: str = ""


class PrivateServer:
    def __init__(self, options: Options, gateway: str) -> None:
        """Returns once it is ready. `gateway` names the class that plays that actor."""
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(None)  # Whatever default the program has set.
        with theirs:
            theirs.settimeout(None)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _HOST, gateway, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the program to handle.
            )
        try:
            self.plan, self.socket_path = self._start(options)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Returns once every process has ended."""
        with self._channel, suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _start(self, options: Options) -> tuple[Plan, str]:
        line = b""
        with suppress(ConnectionError), self._channel.makefile("rb") as lines:
            self._channel.sendall(msgspec.json.encode(options) + b"\n", socket.MSG_NOSIGNAL)
            line = lines.readline()
        if not line:
            raise EngineError(f"the supervisor ended as it started, with exit code {self._process.wait()}")
        report = msgspec.json.decode(line, type=Report)
        if report.plan is None:
            raise EngineError(report.problem)
        return report.plan, report.socket_path
