"""One cast at work: the supervisor brings it up, tells it of every change, and takes it down."""

import math
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.rendezvous import address_of
from greenroom.actors.runtime.supervisor.casting import Casting
from greenroom.actors.runtime.supervisor.child import LOOK_INTERVAL_S, Child
from greenroom.actors.runtime.supervisor.children import Script
from greenroom.actors.runtime.supervisor.ensemble import Ensemble
from greenroom.actors.runtime.supervisor.role import Role
from greenroom.actors.runtime.supervisor.stage import Stage
from greenroom.kernels.memfd import create_memfd
from greenroom.messages.base import Message
from greenroom.messages.cast import STARTING, Actor, Cue, Drain, Member, Progress, Verdict
from greenroom.messages.control import Allowance, Claim, Engage, Loaded, Loading, Setup, Taps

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
_LAST_WRITES_S = 5.0  # For the KV manager to get its pages to the disk.


@dataclass(eq=False)
class Seat:
    """A member's place in the cast. A gateway has one in every cast, each with a link and a board of its own."""

    child: Child
    member: Member
    link: Link
    board: Board
    first_roster: int = 0
    left: anyio.Event = field(default_factory=anyio.Event)

    def tell(self, message: Message) -> None:
        self.child.tell(message, link=self.link)


class Company:
    def __init__(
        self,
        stage: Stage,
        tasks: TaskGroup,
        number: int,
        setup: Setup,
        scripts: Mapping[Actor, Script],
        ensemble: Ensemble,
        report: Callable[[Claim | Loading | Loaded], Awaitable[Allowance | None]],
    ) -> None:
        """`setup` has what is common to all its actors."""
        self.stage = stage
        self.number = number
        self.setup = setup
        self.casting = Casting()
        self.castings = [self.casting]
        self.ensemble = ensemble
        self.roles: dict[Actor, Role[Any]] = {
            actor: ensemble.role if actor is Actor.EXECUTOR else Role(self, actor, script)
            for actor, script in scripts.items()
        }
        self.seats: list[Seat] = []
        self.leaving = False
        self.arenas: list[list[int]] = [[] for _ in range(setup.options.layout.cast_ranks)]
        self.frames_fd = create_memfd("frames")  # It is given its size once there is a plan.
        self._tasks = tasks
        self._report = report
        hosts = ensemble.join(self)
        self._kept_roles = [role for role in self.roles.values() if hosts or role is not ensemble.role]
        self._verdict = Verdict(0)

    async def load(self) -> None:
        """Returns once the arena is full."""
        self._tasks.start_soon(self._keep_watch)
        self._tasks.start_soon(self.ensemble.hold_together)
        async with anyio.create_task_group() as starts:
            for role in self._kept_roles:
                starts.start_soon(self.ensemble.load if role is self.ensemble.role else role.prepare)
        await self.ensemble.wait_until_loaded()

    async def open(self, patience_s: float = math.inf) -> None:
        """Returns once a request has been through every actor, which takes a gateway."""
        async with anyio.create_task_group() as starts:
            for role in self._kept_roles:
                starts.start_soon(role.open)
        for role in self._kept_roles:
            self._tasks.start_soon(role.run)
        with anyio.move_on_after(patience_s):
            while self.casting.problem == STARTING:
                await self.stage.news.wait()
        if self.casting.problem == STARTING:
            raise StartError(f"it served no request in {patience_s:.0f} s")
        if self.casting.problem:
            raise StartError(self.casting.problem)

    async def leave(self) -> None:
        """A request that came as this was decided is served first. Actors are still replaced meanwhile."""
        self.leaving = True
        for seat in (gateways := self.seats_of(Actor.GATEWAY)):
            seat.tell(Drain())
        for seat in gateways:
            await seat.left.wait()
        await self.finish_writing()

    async def finish_writing(self) -> None:
        with anyio.move_on_after(_LAST_WRITES_S if self.setup.options.kv_disk_folder else 0):
            while any(seat.board.queue_depth for seat in self.seats_of(Actor.KV_MANAGER)):  # noqa: ASYNC110
                await anyio.sleep(0.01)

    async def strike(self, problem: str | None) -> None:
        """Call this once its tasks have ended. When it returns, its processes and its memory have gone."""
        self.ensemble.leave(self, problem)
        for seat in list(self.seats):
            self.see_off(seat.child, died=False)
        await self.stage.children.end(self.number)
        for fd in (self.frames_fd, *(fd for arena in self.arenas for fd in arena)):
            os.close(fd)

    @property
    def scripts(self) -> dict[Actor, Script]:
        return {actor: role.script for actor, role in self.roles.items()}

    def seats_of(self, actor: Actor) -> list[Seat]:
        """Oldest first."""
        return [seat for seat in self.seats if seat.member.actor is actor]

    def seat_of(self, child: Child) -> Seat | None:
        return next((seat for seat in self.seats if seat.child is child), None)

    async def start_understudy(self, actor: Actor, script: Script) -> Child:
        setup = replace(self.setup, actor=actor, implementation=script.implementation)
        return await self.stage.children.start_understudy(setup, script, self.number)

    async def fork(self, understudy: Child, actor: Actor) -> Child:
        plan = self.setup.plan
        assert plan
        arena_fds = self.arenas[0] if plan.tiering and plan.shares_cache else ()
        fds = [self.frames_fd, *arena_fds] if actor is Actor.KV_MANAGER else []
        return await self.stage.children.fork(understudy, f"{actor}_standby", self.setup, fds)

    async def hear_of_loading(self, news: Claim | Loading | Loaded) -> Allowance | None:
        if isinstance(news, Loaded):
            self.setup = replace(self.setup, plan=news.plan)
            os.ftruncate(self.frames_fd, news.plan.frame_bytes)
            self.casting.lasting_arena = news.plan.lasting_arena
        return await self._report(news)

    def cue(self, child: Child, actor: Actor) -> None:
        assert child.board
        child.name = actor
        child.member = self.casting.seat(actor, child.address)
        self._seat(Seat(child, child.member, child.link, child.board))

    def engage(self, gateway: Child, implementation: str) -> None:
        """Has the gateway keep a ledger for this cast. Nobody writes to a gateway first, so none need wait for it."""
        assert gateway.member
        member = replace(gateway.member, address=address_of(self.stage.run_folder, self._inbox_of(gateway).name))
        seat = Seat(gateway, member, *gateway.hand_over(Engage(member.address)))
        seat.tell(replace(self.setup, actor=Actor.GATEWAY, implementation=implementation))
        gateway.ledger_boards.append(seat.board)
        self.casting.admit(member)
        self._seat(seat)

    def let_finish(self, child: Child) -> bool:
        return False

    def see_off(self, child: Child, *, died: bool) -> None:
        if seat := self.seat_of(child):
            self.seats.remove(seat)
            self.casting.unseat(seat.member)
            seat.link.close()
            if seat.member.actor is Actor.GATEWAY:
                child.ledger_boards.remove(seat.board)
                self._inbox_of(child).unlink(missing_ok=True)
            if died:
                actor, suspects = seat.member.actor, seat.board.suspects
                self.casting.died(actor, suspects, own_fault=child.own_fault, from_outside=child.killed_from_outside)
            seat.board.close()

    def verdict_on(self, child: Child) -> Verdict | None:
        seat = self.seat_of(child)
        return self._verdict if seat and self._verdict.roster >= seat.first_roster else None

    def announce(self) -> None:
        roster = self.casting.next_roster()
        for seat in self.seats:
            seat.tell(roster)
        self.stage.changed()

    def announce_taps(self) -> None:
        for seat in self.seats:
            seat.tell(self._taps())

    def _taps(self) -> Taps:
        taps = [tap for tap in self.stage.taps if tap.model in (None, self.setup.options.name)]
        return Taps(tuple(tap.address for tap in taps if tap.replica in (None, self.setup.replica)))

    def _inbox_of(self, gateway: Child) -> Path:
        return self.stage.run_folder / f"{gateway.pid}-{self.number}"

    def _seat(self, seat: Seat) -> None:
        self.seats.append(seat)
        seat.tell(self._taps())
        seat.tell(Cue(seat.member.epoch))
        seat.first_roster = self.casting.version + 1
        self._tasks.start_soon(self._listen, seat)
        self.announce()

    async def _listen(self, seat: Seat) -> None:
        while news := await seat.link.receive():
            # A gateway that drains has canaries too, but they say nothing of its successor.
            if isinstance(news, Verdict) and [seat] == self.seats_of(Actor.GATEWAY)[-1:]:
                self._verdict = news
                self.stage.changed()
                # A newcomer's failure is undone, and need end no stream.
                if not (news.error and any(one.child.on_trial for one in self.seats)):
                    self._hear(news)
            elif isinstance(news, Progress):
                self._hear(news)
        seat.left.set()

    def _hear(self, news: Progress | Verdict) -> None:
        health = self.casting.problem, self.casting.stalled
        self.casting.hear(news)
        self.stage.gateways.hear(news)
        if (self.casting.problem, self.casting.stalled) != health:
            self.announce()

    async def _keep_watch(self) -> None:
        while True:
            for _ in range(_RETRY_CANARY_LOOKS):
                await anyio.sleep(LOOK_INTERVAL_S)
                for role in self._kept_roles:
                    role.look()
            if self.casting.problem not in (None, STARTING):
                log.error("not serving", reason=self.casting.problem)
            # One that is still starting may have failed its test while a gateway was on trial, and not been heard.
            if self.casting.problem and (self.casting.problem != STARTING or self._verdict.error):
                self.announce()  # A gateway answers a roster that has a problem with a new canary.
