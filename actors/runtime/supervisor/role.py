"""Keeping one actor on stage: replacing it when it dies, and swapping its code when asked."""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import anyio
import structlog

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.supervisor.casting import Casting
from greenroom.actors.runtime.supervisor.child import Child
from greenroom.actors.runtime.supervisor.children import Script
from greenroom.actors.runtime.supervisor.stage import Stage
from greenroom.messages.cast import Actor, Member, Verdict

log = structlog.get_logger()

_STANDBY_DELAY_S = 0.3  # A new standby would take a core from the recovery that used the last one.
_RETRY_S = 5.0
TRY_OUT_S = 60.0


class Player(Protocol):
    """One incarnation of an actor: a `Child`, or a `Troupe` of them."""

    on_trial: bool
    gone: anyio.Event

    @property
    def name(self) -> str: ...

    @property
    def pid(self) -> int: ...

    @property
    def member(self) -> Member | None: ...

    @property
    def alive(self) -> bool: ...

    @property
    def own_fault(self) -> bool: ...

    @property
    def fate(self) -> str: ...

    def kill(self) -> None: ...


Played = TypeVar("Played", bound=Player)


class Company(Protocol[Played]):
    """What a role needs of its cast, of its ensemble if it is the executor's, or of the doors if the gateway's."""

    stage: Stage

    @property
    def castings(self) -> Sequence[Casting]:
        """Of each cast that it is in."""

    async def start_understudy(self, actor: Actor, script: Script) -> Child: ...

    async def fork(self, understudy: Child, actor: Actor, /) -> Played: ...

    def cue(self, player: Played, actor: Actor, /) -> None: ...

    def let_finish(self, player: Played, /) -> bool:
        """Whether one that is replaced stays for its open requests. If so, it is no longer the role's concern."""

    def see_off(self, player: Played, /, *, died: bool) -> None: ...

    def announce(self) -> None: ...

    def verdict_on(self, player: Played, /) -> Verdict | None:
        """That of a canary which has been through it, if one has."""


class Role(Generic[Played]):
    def __init__(self, company: Company[Played], actor: Actor, script: Script) -> None:
        self.actor = actor
        self.script = script
        self.player: Played | None = None
        self.closing = False  # The server is shutting down, and this actor isn't to be replaced.
        self._company = company
        self._understudy: Child | None = None
        self._standby: Played | None = None
        self._preparing = anyio.Lock()
        self._swapping = anyio.Lock()
        self._dismissed = anyio.Event()
        self._needs_care = anyio.Event()

    async def prepare(self) -> Child:
        """Returns a live understudy, which is started if there is none."""
        if not (self._understudy and self._understudy.alive):
            self._understudy = await self._company.start_understudy(self.actor, self.script)
        return self._understudy

    async def open(self) -> None:
        """Put the first incarnation on. A failure here ends the start-up, where a later one is retried."""
        self._cue(await self._recruit())

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._stay_ready)
            while self.player:
                await self._see_out(self.player)
                self.player = None
                while not (self.player or self.closing):
                    await self._replace()

    def look(self) -> None:
        if any(child and not child.alive for child in (self._understudy, self._standby)):
            self._needs_care.set()

    async def swap(self, script: Script) -> Played:
        """The old code stays at hand until the new has carried a request, and goes on again if it can't."""
        async with self._swapping:
            understudy = await self._company.start_understudy(self.actor, script)
            old = (self.script, self._understudy)
            try:
                newcomer = await self._company.fork(understudy, self.actor)
                old = await self._change_over(script, understudy, newcomer)
                await self._try_out(newcomer)
            except StartError:
                if self._understudy is understudy:
                    await self._change_over(*old, standby=None)
                understudy.kill()
                raise
            if old[1]:
                old[1].kill()
            return newcomer

    async def _try_out(self, child: Played) -> None:
        """Returns once a canary has passed through a newcomer, and raises StartError if none does."""
        child.on_trial, verdict = True, None
        with anyio.move_on_after(TRY_OUT_S):
            while child.alive and not (verdict := self._company.verdict_on(child)):
                await first_of(self._company.stage.news, child.gone)
        child.on_trial = False
        if not child.alive:
            await child.gone.wait()
            raise StartError(f"the new {child.name} ended with {child.fate} before it had served a request")
        if not verdict:
            raise StartError(f"the new {child.name} served no request in {TRY_OUT_S:.0f} s")
        if verdict.error:
            raise StartError(f"the new {child.name} failed a test request: {verdict.error.rstrip('.')}")

    async def _change_over(
        self, script: Script, understudy: Child | None, standby: Played | None
    ) -> tuple[Script, Child | None]:
        async with self._preparing:
            old = (self.script, self._understudy)
            if self._standby:
                self._standby.kill()
            self.script, self._understudy, self._standby = script, understudy, standby
            self._dismissed.set()
            return old

    async def _see_out(self, player: Played) -> None:
        assert player.member
        await first_of(player.gone, self._dismissed)
        if player.alive and self._company.let_finish(player):
            return
        dismissed = player.alive
        player.kill()
        await player.gone.wait()
        # One that was dismissed may yet have crashed in that moment, and an executor's crash must count.
        if died := not (self.closing or (dismissed and not player.own_fault)):
            log.warning("died", child=self.actor, epoch=player.member.epoch, fate=player.fate)
        self._company.see_off(player, died=died)

    async def _replace(self) -> None:
        castings = self._company.castings
        if not any(child and child.alive for child in (self._understudy, self._standby)):
            for casting in castings:
                casting.stalled = True
            self._company.announce()
        if backoff_s := max(casting.backoff_s(self.actor) for casting in castings):
            self._company.announce()
            await anyio.sleep(backoff_s)
        try:
            self._cue(await self._recruit())
        except StartError as error:
            log.error("could not start", child=self.actor, reason=str(error))
            for casting in castings:
                casting.died(self.actor)

    def _cue(self, child: Played) -> None:
        self.player = child
        self._dismissed = anyio.Event()
        self._needs_care.set()
        self._company.cue(child, self.actor)

    async def _recruit(self) -> Played:
        async with self._preparing:
            standby, self._standby = self._standby, None
            if standby and standby.alive:
                return standby
            return await self._company.fork(await self.prepare(), self.actor)

    async def _stay_ready(self) -> None:
        """Keep an understudy alive, and a standby for the executor, whose start is the slowest."""
        while True:
            await self._needs_care.wait()
            await anyio.sleep(_STANDBY_DELAY_S)
            self._needs_care = anyio.Event()
            try:
                async with self._preparing:
                    understudy = await self.prepare()
                    # With no arena to share, a standby would need as much memory again.
                    wanted = self.actor is Actor.EXECUTOR and self._company.castings[0].lasting_arena
                    if wanted and not (self._standby and self._standby.alive):
                        self._standby = await self._company.fork(understudy, self.actor)
            except StartError as error:
                log.error("could not prepare a replacement", child=self.actor, reason=str(error))
                await anyio.sleep(_RETRY_S)
                self._needs_care.set()


async def first_of(*events: anyio.Event) -> None:
    async with anyio.create_task_group() as tasks:

        async def wait(event: anyio.Event) -> None:
            await event.wait()
            tasks.cancel_scope.cancel()

        for event in events:
            tasks.start_soon(wait, event)
