"""An actor's understudy: a process that has done the imports and forks each incarnation."""

import ctypes
import faulthandler
import gc
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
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
from greenroom.actors.runtime.gateway_shell import GatewayShell
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import about_cast, configure_logs, describe
from greenroom.actors.runtime.prctl import set_name, signal_when_parent_dies
from greenroom.actors.runtime.rendezvous import address_of
from greenroom.actors.runtime.shell import Shell
from greenroom.messages.cast import Actor
from greenroom.messages.control import Allowance, Born, Claim, Fork, Hello, Loaded, Loading, Ready, Refused, Setup
from greenroom.messages.plan import Plan
from greenroom.models.errors import ModelError

log = structlog.get_logger()

Load = Callable[[Setup, Board, Callable[[Loading], None], Callable[[Claim], int]], tuple[Plan, Arena | None]]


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
        _shrink()
        self._link.send(Ready())
        while True:
            command, fds = self._link.wait()
            if not isinstance(command, Fork):
                return
            link_fd, board_fd, *memory_fds = fds
            own = replace(command.setup or setup, actor=setup.actor, implementation=setup.implementation)
            if memory_fds:
                own = replace(own, frames_fd=memory_fds[0], arena_fds=tuple(memory_fds[1:]))
            self._fork(core, own, link_fd, board_fd)
            for fd in fds:
                os.close(fd)

    def _fork(self, core: type[Core[Any]], setup: Setup, link_fd: int, board_fd: int) -> None:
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
                self._act(core, setup, Link.inherit(link_fd), board_fd)
            status = 0
        except BaseException as error:
            log.error("crashed", error=describe(error))
        finally:
            os._exit(status)

    def _act(self, core_type: type[Core[Any]], setup: Setup, link: Link, board_fd: int) -> None:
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
        if self._actor is not Actor.GATEWAY:
            about_rank = {"rank": setup.rank.number} if setup.rank.layout.cast_ranks > 1 else {}
            structlog.contextvars.bind_contextvars(**about_cast(setup), **about_rank)
        among_peers = getattr(core_type, "among_peers", nullcontext)
        try:
            with among_peers():
                play = self._prepare(core_type, setup, link, Board(board_fd))
        except Exception as error:
            link.send(_refusal(error))
            return
        with among_peers():
            play()

    def _prepare(self, core_type: Any, setup: Setup, link: Link, board: Board) -> Callable[[], object]:
        """Returns the rest of the process's life. Only the executor's class can load, or has ranks."""
        plan, address = setup.plan, address_of(self._run_folder, os.getpid())
        if self._actor is Actor.EXECUTOR and not plan:
            _load(core_type.load, setup, link, board)
            return link.wait  # The first rank to end would take the others with it.
        if setup.rank.number:
            return partial(core_type.build_follower(setup, plan, board).run, link)
        core = plan and core_type.build(setup, plan, board)

        async def act() -> None:
            try:
                shell = (
                    Shell(core, setup, link, address, partial(core.front, setup))
                    if core
                    else GatewayShell(core_type, setup, link, board)
                )
            except StartError as error:
                link.send(_refusal(error))
                return
            link.send(Ready(address))
            await shell.run()

        return partial(anyio.run, act, backend_options={"use_uvloop": True})

    def _exit(self) -> NoReturn:
        """If the supervisor has been killed, there is nobody else to remove its sockets."""
        deadline_s = time.monotonic() + 0.2  # Its links close a moment before its children are orphaned.
        while os.getppid() == self._supervisor_pid and time.monotonic() < deadline_s:
            time.sleep(0.01)
        if os.getppid() != self._supervisor_pid:
            shutil.rmtree(self._run_folder, ignore_errors=True)
        os._exit(0)


def _load(load: Load, setup: Setup, link: Link, board: Board) -> None:
    def report(news: Loading) -> None:
        board.advance()
        link.send(news)

    def claim(claim: Claim) -> int:
        link.send(claim)
        allowance, _ = link.wait()
        if not isinstance(allowance, Allowance):
            raise StartError("the supervisor has gone")
        return allowance.total_bytes

    set_name("gr-loader")
    plan, arena = load(setup, board, report, claim)
    link.send(Loaded(plan), arena or ())


def _refusal(error: Exception) -> Refused:
    expected = isinstance(error, StartError | ModelError)
    return Refused(" ".join((str(error) if expected else f"{describe(error)}: {error}").split())[:2000])


def _shrink() -> None:
    """Give back what the imports used, and keep the collector off the rest, so that forks go on sharing it."""
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
