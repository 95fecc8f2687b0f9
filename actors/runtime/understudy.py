"""An actor's understudy: a process that has done the imports and the slow loading, and forks each incarnation."""

import ctypes
import faulthandler
import gc
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import anyio
import anyio._backends._asyncio  # anyio imports this on first use, which is too late: a restart would wait for it.
import structlog
import uvloop  # noqa: F401
from msgspec.structs import replace

from greenroom.actors.runtime.arena import Arena
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, StartError, import_core
from greenroom.actors.runtime.fates import ended_early
from greenroom.actors.runtime.gateway_shell import GatewayShell
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import about_cast, configure_logs, describe
from greenroom.actors.runtime.prctl import set_name, signal_when_parent_dies
from greenroom.actors.runtime.rendezvous import address_of
from greenroom.actors.runtime.shell import Shell
from greenroom.messages.cast import Actor
from greenroom.messages.config import Plan
from greenroom.messages.control import Allowance, Born, Claim, Fork, Hello, Loaded, Loading, Ready, Refused, Setup
from greenroom.models.errors import ModelError

log = structlog.get_logger()

Load = Callable[[Setup, Board, Callable[[Loading], None], Callable[[Claim], int]], tuple[Plan, Arena | None]]

_PROGRESS_INTERVAL_S = 5.0


class Understudy:
    def __init__(self, actor: Actor, link: Link, supervisor_pid: int, run_folder: Path) -> None:
        self._actor = actor
        self._link = link
        self._supervisor_pid = supervisor_pid
        self._run_folder = run_folder

    def run(self, implementation: str) -> NoReturn:
        set_name(f"gr-us-{self._actor}")
        # A terminal or an init system signals the whole process group. It is for the supervisor to say what ends.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # SIGKILL would leave it no time to tidy up, and SIGCONT is the only other that reaches a stopped process.
        signal.signal(signal.SIGCONT, lambda *_: os.getppid() == self._supervisor_pid or self._exit())
        signal_when_parent_dies(signal.SIGCONT)
        try:
            self._serve(import_core(self._actor, implementation))
        except Exception as error:
            self._link.send(_refusal(error))
        self._exit()

    def _serve(self, core: type[Core[Any]]) -> None:
        self._link.send(Hello(core.message_version))
        setup, _ = self._link.wait()
        if not isinstance(setup, Setup):
            return
        configure_logs(setup.options.log_level, self._actor)
        if self._actor is not Actor.GATEWAY:  # That one belongs to no cast.
            structlog.contextvars.bind_contextvars(**about_cast(setup))
        core.preload(setup)
        gc.freeze()  # The collector has been off since the entrance, and need never look at what the imports made.
        gc.enable()
        if setup.plan is None and (load := getattr(core, "load", None)):
            self._load(load, setup)
        _shrink()
        self._link.send(Ready())
        while True:
            command, fds = self._link.wait()
            if not isinstance(command, Fork):
                return
            link_fd, board_fd, *arena_fds = fds
            self._fork(core, replace(setup, arena_fds=tuple(arena_fds)), command.plan, link_fd, board_fd)
            for fd in fds:
                os.close(fd)

    def _load(self, load: Load, setup: Setup) -> None:
        """In a fork, since a process that has used a GPU can have no forks that do."""
        understudy_pid = os.getpid()
        if loader := os.fork():
            if exit_code := os.waitstatus_to_exitcode(os.waitpid(loader, 0)[1]):
                raise StartError(ended_early("loader", exit_code))
            return
        status = 1
        try:
            signal.signal(signal.SIGCONT, signal.SIG_DFL)
            signal_when_parent_dies(signal.SIGKILL)
            if os.getppid() == understudy_pid:
                set_name("gr-loader")
                threading.Thread(target=self._pass_on_progress, args=(board := Board(),), daemon=True).start()
                plan, arena = load(setup, board, self._link.send, self._claim)
                self._link.send(Loaded(plan), arena or ())
                status = 0
        except Exception as error:
            self._link.send(_refusal(error))
        finally:
            os._exit(status)

    def _claim(self, claim: Claim) -> int:
        self._link.send(claim)
        allowance, _ = self._link.wait()
        if not isinstance(allowance, Allowance):
            raise StartError("the supervisor has gone")
        return allowance.total_bytes

    def _pass_on_progress(self, board: Board) -> None:
        """The supervisor gives up on a loader that is silent, as one that compiles kernels would be for minutes."""
        while True:
            seen = board.progress
            time.sleep(_PROGRESS_INTERVAL_S)
            if board.progress != seen:
                self._link.send(Loading(1.0))

    def _fork(self, core: type[Core[Any]], setup: Setup, plan: Plan | None, link_fd: int, board_fd: int) -> None:
        """Fork twice, so that the supervisor adopts the actor: only a parent can reap it and learn how it died."""
        if go_between := os.fork():
            os.waitpid(go_between, 0)
            return
        status = 1
        try:
            signal.signal(signal.SIGCONT, signal.SIG_DFL)
            go_between = os.getpid()
            if os.fork() == 0:
                while os.getppid() == go_between:
                    time.sleep(0.0002)
                self._act(core, setup, plan, Link.inherit(link_fd), board_fd)
            status = 0
        except BaseException as error:
            log.error("crashed", error=describe(error))
        finally:
            os._exit(status)

    def _act(self, core_type: type[Core[Any]], setup: Setup, plan: Plan | None, link: Link, board_fd: int) -> None:
        signal_when_parent_dies(signal.SIGKILL)
        if os.getppid() != self._supervisor_pid:
            return
        self._link.close()
        set_name(f"gr-{self._actor}")
        if self._actor is not Actor.GATEWAY:  # Killing any other costs no stream.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable()
        with suppress(OSError):  # A core dump that held the arena would put off recovery for as long as it took.
            Path("/proc/self/coredump_filter").write_text("0x11")
        link.send(Born(os.getpid()))
        address, board = address_of(self._run_folder, os.getpid()), Board(board_fd)
        try:
            core = plan and core_type.build(setup, plan, board)
        except Exception as error:
            link.send(_refusal(error))
            return

        async def act() -> None:
            shell = (
                Shell(core, setup, link, address, partial(core.front, setup))
                if core
                else GatewayShell(core_type, setup, link, board)
            )
            link.send(Ready(address))
            await shell.run()

        anyio.run(act, backend_options={"use_uvloop": True})

    def _exit(self) -> NoReturn:
        """If the supervisor has been killed, there is nobody else to remove its sockets."""
        deadline_s = time.monotonic() + 0.2  # Its links close a moment before its children are orphaned.
        while os.getppid() == self._supervisor_pid and time.monotonic() < deadline_s:
            time.sleep(0.01)
        if os.getppid() != self._supervisor_pid:
            shutil.rmtree(self._run_folder, ignore_errors=True)
        os._exit(0)


def _refusal(error: Exception) -> Refused:
    expected = isinstance(error, StartError | ModelError)
    return Refused(" ".join((str(error) if expected else f"{describe(error)}: {error}").split())[:2000])


def _shrink() -> None:
    """Give back what loading used, and keep the collector off the rest, so that forks go on sharing it."""
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
