"""The supervisor's child processes: starting them, looking in on them and reaping them."""

import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.fates import ended_early
from greenroom.actors.runtime.fence import wait_for_exit
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.supervisor.child import LOOK_INTERVAL_S, Child
from greenroom.messages.base import Message
from greenroom.messages.control import Born, Fork, Hello, Ready, Refused, Setup
from greenroom.messages.wire import MESSAGE_VERSION

Expected = TypeVar("Expected", bound=Message)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNDERSTUDY = "greenroom.actors.runtime.entrance"
_START_TIMEOUT_S = 120.0  # With no sign of progress. Loading and compiling give those, so their length is free.
# The kernels' pool is the only one that computes. These would each start a thread for every core of the host.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
# A library that asks torch whether there is a GPU would otherwise initialize CUDA, which then fails in every fork.
_SAFE_TO_FORK = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TOKENIZERS_PARALLELISM": "false"}


class Script(NamedTuple):
    """The code that plays an actor."""

    implementation: str
    search_path: tuple[str, ...] = ()


class Children:
    def __init__(self, tasks: TaskGroup, run_folder: Path, hang_timeout_s: float, variables: Mapping[str, str]) -> None:
        self.alive: list[Child] = []
        self._variables = variables
        self.tasks = tasks
        self._run_folder = run_folder
        self._hang_timeout_s = hang_timeout_s
        self._unborn = 0

    async def start_understudy(self, setup: Setup, script: Script, cast: int | None = None) -> Child:
        with _short_of_resources(setup.actor):
            child = self._spawn(setup, script, cast)
        with _starting(child):
            hello, _ = await expect(child, Hello)
            if hello.message_version != MESSAGE_VERSION:
                raise StartError(
                    f"{script.implementation} speaks message version {hello.message_version}, and this server "
                    f"speaks {MESSAGE_VERSION}"
                )
            child.tell(setup)
            await expect(child, Ready)
        return child

    async def fork(self, understudy: Child, name: str, setup: Setup | None = None, fds: Sequence[int] = ()) -> Child:
        """Returns a process that has built its core, and stands by for its cue."""
        child = await self.beget(understudy, name, understudy.cast, setup, fds)
        with _starting(child):
            await get_ready(child)
        return child

    async def beget(
        self, understudy: Child, name: str, cast: int | None, setup: Setup | None, fds: Sequence[int]
    ) -> Child:
        """Returns a process that has only just been forked."""
        with _short_of_resources(name):
            link, board = understudy.hand_over(Fork(setup), fds)
        born = None
        self._unborn += 1
        try:
            with anyio.move_on_after(_START_TIMEOUT_S) as patience:
                born = await link.receive()
        finally:
            self._unborn -= 1
            if not isinstance(born, Born):  # A fork that comes after all then ends by itself.
                link.close()
        if not isinstance(born, Born):
            if patience.cancelled_caught:
                understudy.kill()
            with anyio.move_on_after(LOOK_INTERVAL_S):  # If it is dying, the next try must not take it for alive.
                await understudy.gone.wait()
            raise StartError(f"the {understudy.name} could not fork")
        child = self._adopt(Child(name, born.pid, link, board, cast))
        child.rank = setup.rank if setup and setup.rank.layout.ranks > 1 else None
        return child

    async def end(self, cast: int) -> None:
        """Returns once all its processes have been reaped."""
        for child in (members := [child for child in self.alive if child.cast == cast]):
            child.kill()
        for child in members:
            await child.gone.wait()
            if child.board:
                child.board.close()

    def look(self) -> None:
        for child in self.alive:
            child.look(self._hang_timeout_s)
        if not self._unborn:  # Or a stranger might be an actor that has yet to tell its pid.
            self._reap_strangers()

    def _reap_strangers(self) -> None:
        """Every orphaned descendant becomes ours: what an actor started, or a fork that died before it spoke."""
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if any(child.pid == ended.si_pid for child in self.alive):
                    return
                os.waitpid(ended.si_pid, 0)
                (self._run_folder / str(ended.si_pid)).unlink(missing_ok=True)  # A fork may outlive its cast.

    def _spawn(self, setup: Setup, script: Script, cast: int | None) -> Child:
        link, theirs = Link.pair()
        fds = [fd for fd in (theirs.fileno(), setup.listener_fd) if fd >= 0]
        arguments = [setup.actor, script.implementation, theirs.fileno(), os.getpid(), self._run_folder]
        with theirs:
            pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", _UNDERSTUDY, *map(str, arguments), *script.search_path],
                {**os.environ, **_ONE_THREAD, **_SAFE_TO_FORK, **self._variables},
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, fd) for fd in fds],  # This clears close-on-exec.
                setsigmask=STOP_SIGNALS,  # Until it can ignore them, or an early Ctrl-C would print its traceback.
            )
        return self._adopt(Child(f"{setup.actor}_understudy", pid, link, None, cast))

    def _adopt(self, child: Child) -> Child:
        self.alive.append(child)
        self.tasks.start_soon(self._reap, child)
        return child

    async def _reap(self, child: Child) -> None:
        await wait_for_exit(child.pid)
        child.exit_code = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])  # noqa: ASYNC222
        self.alive.remove(child)
        child.gone.set()
        (self._run_folder / str(child.pid)).unlink(missing_ok=True)
        if child.started:  # Otherwise its link may still hold the reason why it didn't.
            child.link.close()


def end_all_children() -> None:
    """Kill and reap every child of this process, and any that is adopted meanwhile."""
    while True:
        for pid in _child_pids():
            os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def _child_pids() -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)


@contextmanager
def _short_of_resources(name: str) -> Iterator[None]:
    """With no descriptor or process to be had, a replacement is tried again later, like any that fails to start."""
    try:
        yield
    except OSError as error:
        raise StartError(f"the {name} could not be started: {error.strerror}") from error


@contextmanager
def _starting(child: Child) -> Iterator[None]:
    try:
        yield
        if not child.alive:
            raise StartError(f"the {child.name} ended as it started, with {child.fate}")
    except BaseException:
        child.abandon()
        raise
    child.started = True


async def get_ready(child: Child) -> None:
    child.address = (await expect(child, Ready))[0].address


async def expect(child: Child, kind: type[Expected]) -> tuple[Expected, list[int]]:
    """The next message of a child that is starting, with its descriptors. Raises StartError."""
    seen, name = None, f"{child.name} of {child.rank}" if child.rank else child.name
    while seen != (seen := sum(one.progress for one in (child, *child.peers))):
        with anyio.move_on_after(_START_TIMEOUT_S):
            message, fds = await child.link.receive_with_fds()
            if isinstance(message, Refused):
                raise StartError(message.reason)
            if isinstance(message, kind):
                return message, fds
            await child.gone.wait()
            raise StartError(ended_early(name, child.exit_code or 0))
    raise StartError(f"the {name} made no progress in starting for {_START_TIMEOUT_S:.0f} s")
