"""The supervisor at work: it brings up the cast, tells it of every change, and takes it down."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.supervisor.casting import STARTING, Casting
from greenroom.actors.runtime.supervisor.children import LOOK_INTERVAL_S, Child, Children, Script
from greenroom.actors.runtime.supervisor.listener import start_listening, url_of
from greenroom.actors.runtime.supervisor.role import Role, first_of
from greenroom.kernels.memfd import create_memfd
from greenroom.messages.cast import Actor, Cue, Drain, Progress, Verdict
from greenroom.messages.config import Options, Plan
from greenroom.messages.control import Loaded, Loading, Setup, Taps

log = structlog.get_logger()

IMPLEMENTATIONS = {
    Actor.EXECUTOR: "greenroom.actors.executor:Executor",  # The slowest to import start first.
    Actor.TOKENIZER: "greenroom.actors.tokenizer:Tokenizer",
    Actor.DETOKENIZER: "greenroom.actors.detokenizer:Detokenizer",
    Actor.KV_MANAGER: "greenroom.actors.kv_manager:KvManager",
    Actor.SCHEDULER: "greenroom.actors.scheduler:Scheduler",
    Actor.GATEWAY: "greenroom.gateway.actor:Gateway",
}
_RETRY_CANARY_LOOKS = 20
_TRY_OUT_S = 60.0
_LAST_WORDS_S = 2.0  # For a gateway to tell its clients that their requests are cut.
_LAST_WRITES_S = 5.0  # For the KV manager to get its pages to the disk.


class Company:
    def __init__(
        self,
        tasks: TaskGroup,
        options: Options,
        folder: Path,
        listener: socket.socket,
        run_folder: Path,
        report: Callable[[Loading | Loaded], None],
        gateway: str | None = None,
    ) -> None:
        self.url = url_of(listener, "https" if options.ssl_certfile else "http")
        self.casting = Casting()
        self.children = Children(tasks, run_folder, options.hang_timeout)
        implementations = IMPLEMENTATIONS | ({Actor.GATEWAY: gateway} if gateway else {})
        self.roles = {actor: Role(self, actor, Script(path)) for actor, path in implementations.items()}
        self.taps: list[str] = []
        self._tasks = tasks
        self._options = options
        self._folder = folder
        self._listener = listener
        self._run_folder = run_folder
        self._report = report
        self._arena_fds: list[int] = []
        self._frames_fd = create_memfd("frames")  # It is given its size once there is a plan.
        self._plan: Plan | None = None
        self._verdict = Verdict(0)
        self._news = anyio.Event()
        self._on_trial: set[Child] = set()

    async def open(self) -> None:
        """Returns once a request has been through every actor."""
        self._tasks.start_soon(self._keep_watch)
        async with anyio.create_task_group() as starts:
            for role in self.roles.values():
                starts.start_soon(role.prepare)
        start_listening(self._listener)
        async with anyio.create_task_group() as starts:
            for role in self.roles.values():
                starts.start_soon(role.open)
        for role in self.roles.values():
            self._tasks.start_soon(role.run)
        while self.casting.problem == STARTING:
            await self._news.wait()
        if self.casting.problem:
            raise StartError(self.casting.problem)

    async def close(self, grace_s: float) -> None:
        """Let open requests finish. The other actors are still replaced meanwhile, should they die."""
        self.roles[Actor.GATEWAY].closing = True
        gateways = [child for child in self._on_stage() if child.member and child.member.actor is Actor.GATEWAY]
        for gateway in gateways:
            gateway.tell(Drain(grace_s))
        with anyio.move_on_after(grace_s + _LAST_WORDS_S):
            for gateway in gateways:
                await gateway.gone.wait()
        with anyio.move_on_after(_LAST_WRITES_S if self._options.kv_disk_folder else 0):
            while (writer := self.roles[Actor.KV_MANAGER].player) and writer.board and writer.board.queue_depth:  # noqa: ASYNC110
                await anyio.sleep(0.01)

    async def start_understudy(self, actor: Actor, script: Script) -> Child:
        listener_fd = self._listener.fileno() if actor is Actor.GATEWAY else -1
        setup = Setup(actor, script.implementation, self._options, str(self._folder), self._plan, listener_fd)
        frames_fd = self._frames_fd if actor in (Actor.EXECUTOR, Actor.KV_MANAGER) else -1
        setup = replace(setup, run_folder=str(self._run_folder), frames_fd=frames_fd)
        return await self.children.start_understudy(setup, script, self._hear_of_loading)

    async def fork(self, understudy: Child, actor: Actor) -> Child:
        assert self._plan
        moves_pages = actor is Actor.KV_MANAGER and self._plan.tiering and self._plan.shares_cache
        arena_fds = self._arena_fds if actor is Actor.EXECUTOR or moves_pages else ()
        return await self.children.fork(understudy, f"{actor}_standby", self._plan, arena_fds)

    def cue(self, child: Child, actor: Actor) -> None:
        child.name = actor
        child.member = self.casting.seat(actor, child.address)
        child.tell(Taps(tuple(self.taps)))
        child.tell(Cue(child.member.epoch))
        self.announce()
        child.first_roster = self.casting.version
        self._tasks.start_soon(self._listen, child)

    def drain(self, gateway: Child) -> None:
        async def unseat_when_gone() -> None:
            assert gateway.member
            await gateway.gone.wait()
            self.casting.unseat(gateway.member)
            self.announce()

        gateway.name = "gateway_draining"
        self._tasks.start_soon(unseat_when_gone)

    def announce(self) -> None:
        roster = self.casting.next_roster()
        for child in self._on_stage():
            child.tell(roster)
        self._wake()

    def announce_taps(self) -> None:
        for child in self._on_stage():
            child.tell(Taps(tuple(self.taps)))

    async def try_out(self, child: Child) -> None:
        """Returns once a canary has passed through a newcomer, and raises StartError if none does."""
        self._on_trial.add(child)
        with anyio.move_on_after(_TRY_OUT_S) as patience:
            while child.alive and not (child.member and self._verdict.roster >= child.first_roster):
                await first_of(self._news, child.gone)
        self._on_trial.remove(child)
        if patience.cancelled_caught:
            raise StartError(f"the new {child.name} served no request in {_TRY_OUT_S:.0f} s")
        if not child.alive:
            raise StartError(f"the new {child.name} ended with {child.fate} before it had served a request")
        if self._verdict.error:
            raise StartError(f"the new {child.name} failed a test request: {self._verdict.error.rstrip('.')}")

    def _on_stage(self) -> list[Child]:
        return [child for child in self.children.alive if child.member]

    def _wake(self) -> None:
        self._news.set()
        self._news = anyio.Event()

    def _hear_of_loading(self, news: Loading | Loaded, fds: list[int]) -> None:
        if isinstance(news, Loaded):
            self._plan, self._arena_fds = news.plan, fds
            os.ftruncate(self._frames_fd, news.plan.frame_bytes)
            self.casting.lasting_arena = news.plan.lasting_arena
        self._report(news)

    async def _listen(self, child: Child) -> None:
        while news := await child.link.receive():
            # A gateway that drains has canaries too, but they say nothing of its successor.
            if isinstance(news, Verdict) and child is self.roles[Actor.GATEWAY].player:
                self._verdict = news
                self._wake()
                if not (news.error and self._on_trial):  # A newcomer's failure is undone, and need end no stream.
                    self._hear(news)
            elif isinstance(news, Progress):
                self._hear(news)

    def _hear(self, news: Progress | Verdict) -> None:
        problem = self.casting.problem
        self.casting.hear(news)
        if self.casting.problem != problem:
            self.announce()

    async def _keep_watch(self) -> None:
        while True:
            for _ in range(_RETRY_CANARY_LOOKS):
                await anyio.sleep(LOOK_INTERVAL_S)
                self.children.look()
                for role in self.roles.values():
                    role.look()
            if self.casting.problem not in (None, STARTING):
                log.error("not serving", reason=self.casting.problem)
                self.announce()  # A gateway answers a roster that has a problem with a new canary.
