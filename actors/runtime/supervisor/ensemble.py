"""The executors that start and restart together: every rank of a cast, or of all the casts that share experts."""

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Protocol
from uuid import uuid4

import anyio
from msgspec.structs import replace

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.supervisor.casting import Casting
from greenroom.actors.runtime.supervisor.child import Child
from greenroom.actors.runtime.supervisor.children import Script, expect, get_ready
from greenroom.actors.runtime.supervisor.role import Role
from greenroom.actors.runtime.supervisor.stage import Stage
from greenroom.actors.runtime.supervisor.troupe import Troupe, together
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Verdict
from greenroom.messages.control import Allowance, Claim, Loaded, Loading, Setup
from greenroom.messages.layout import Layout


class Cast(Protocol):
    """What an ensemble needs of each company."""

    number: int
    setup: Setup
    casting: Casting
    arenas: list[list[int]]  # Each rank's descriptors.
    frames_fd: int

    async def hear_of_loading(self, news: Claim | Loading | Loaded) -> Allowance | None: ...

    def cue(self, child: Child, actor: Actor) -> None: ...

    def see_off(self, child: Child, *, died: bool) -> None: ...

    def announce(self) -> None: ...

    def verdict_on(self, child: Child) -> Verdict | None: ...


class Ensemble:
    """One understudy forks them all. A cast that is struck takes the others with it, and they form a new ensemble."""

    def __init__(self, stage: Stage, layout: Layout, script: Script) -> None:
        self.stage = stage
        self.role: Role[Troupe] = Role(self, Actor.EXECUTOR, script)
        self._layout = layout
        self._casts: list[Cast] = []
        self._loaded = anyio.Event()
        self._problem: str | None = None
        self._disbanded = anyio.Event()

    @property
    def has_room(self) -> bool:
        return len(self._casts) < self._layout.replicas and not self._problem

    @property
    def castings(self) -> list[Casting]:
        return [cast.casting for cast in self._casts]

    def join(self, cast: Cast) -> bool:
        """Whether it is the last, which then looks after the role for all."""
        self._casts = sorted([*self._casts, cast], key=lambda one: one.setup.replica)
        return not self.has_room

    def leave(self, cast: Cast, problem: str | None) -> None:
        self._casts = [one for one in self._casts if one is not cast]
        self._problem = self._problem or problem or "a replica that shares its experts has gone"
        self._disbanded.set()

    async def hold_together(self) -> None:
        """Raises StartError once a cast has left."""
        await self._disbanded.wait()
        raise StartError(self._problem)

    async def load(self) -> None:
        """Fills every rank's arena. A loader is a fork too, since a process that has used a GPU can have none."""
        async with self._forks(await self.role.prepare(), "executor_loader") as loaders:
            await together(lambda cast: _load(cast, loaders.of_cast(cast.number)), self._casts)
        for loader in loaders.members:
            loader.abandon()
        await loaders.gone.wait()  # Only now is a GPU's memory free for the executors.
        self._loaded.set()

    async def wait_until_loaded(self) -> None:
        await self._loaded.wait()

    async def start_understudy(self, actor: Actor, script: Script) -> Child:
        self._require_all()
        first = self._casts[0]
        setup = replace(first.setup, actor=actor, implementation=script.implementation)
        return await self.stage.children.start_understudy(setup, script, first.number)

    async def fork(self, understudy: Child, actor: Actor) -> Troupe:
        async with self._forks(understudy, f"{actor}_standby") as troupe:
            await together(get_ready, troupe.members)
            if not troupe.alive:
                await troupe.gone.wait()
                raise StartError(f"the {troupe.name} ended as it started, with {troupe.fate}")
        for member in troupe.members:  # Until now, one that was idle might not have answered a ping.
            member.started = True
        return troupe

    def cue(self, troupe: Troupe, actor: Actor) -> None:
        for cast in self._casts:
            lead, *followers = troupe.of_cast(cast.number)
            cast.cue(lead, actor)
            for follower in followers:
                follower.name, follower.member = lead.name, lead.member

    def let_finish(self, troupe: Troupe) -> bool:
        return False

    def see_off(self, troupe: Troupe, *, died: bool) -> None:
        """Any cast's request may bring down a rank, through its experts. Its own cast's are the likeliest."""
        culprit, leads = troupe.culprit, [troupe.of_cast(cast.number)[0] for cast in self._casts]
        boards = [lead.board.suspects if lead.board else () for lead in leads]
        everyone = tuple(itertools.chain(*boards))
        for cast, lead, own in zip(self._casts, leads, boards, strict=True):
            cast.see_off(lead, died=False)
            if died:
                suspects = own if own and cast.number == culprit.cast and not culprit.hung else everyone
                from_outside = culprit.killed_from_outside
                cast.casting.died(Actor.EXECUTOR, suspects, own_fault=culprit.own_fault, from_outside=from_outside)

    def announce(self) -> None:
        for cast in self._casts:
            cast.announce()

    def verdict_on(self, troupe: Troupe) -> Verdict | None:
        """The worst, once there is one from every cast."""
        verdicts = [found for cast in self._casts if (found := cast.verdict_on(troupe.of_cast(cast.number)[0]))]
        heard_all = len(verdicts) == self._layout.replicas
        return max(verdicts, key=lambda verdict: bool(verdict.error)) if heard_all else None

    def _require_all(self) -> None:
        if self._problem:
            raise StartError(self._problem)

    @asynccontextmanager
    async def _forks(self, understudy: Child, name: str) -> AsyncIterator[Troupe]:
        """A process for each rank. All are killed if the block fails."""
        children, meeting = self.stage.children, self.stage.run_folder / f"ranks-{uuid4().hex}"

        async def clear_up(troupe: Troupe) -> None:
            await troupe.gone.wait()
            meeting.unlink(missing_ok=True)

        members: list[Child] = []
        try:
            for replica, cast in enumerate(self._casts):
                for rank in self._layout.ranks_of(replica):
                    self._require_all()
                    setup = replace(cast.setup, rank=rank, meeting=str(meeting))
                    fds = [cast.frames_fd, *cast.arenas[rank.number]]
                    members.append(await children.beget(understudy, name, cast.number, setup, fds))
            children.tasks.start_soon(clear_up, troupe := Troupe(members, children.tasks))
            yield troupe
        except BaseException:
            for member in members:
                member.abandon()
            raise


async def _load(cast: Cast, loaders: Sequence[Child]) -> None:
    """The loaders of a cast agree among themselves, so the first speaks for all."""

    async def attend(number: int) -> Loaded:
        while True:
            news, fds = await expect(loaders[number], Message)
            if isinstance(news, Loaded):
                cast.arenas[number] = fds
                return news
            if isinstance(news, Loading) and not number:
                await cast.hear_of_loading(news)

    (claim, _), *_ = await together(lambda loader: expect(loader, Claim), loaders)
    if allowance := await cast.hear_of_loading(claim):
        for loader in loaders:
            loader.tell(allowance)
    loaded, *_ = await together(attend, range(len(loaders)))
    await cast.hear_of_loading(loaded)
