"""The supervisor's side of the gateway, which is one process in front of every cast."""

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from greenroom.actors.runtime.supervisor.child import Child
from greenroom.actors.runtime.supervisor.children import Script
from greenroom.actors.runtime.supervisor.company import Company
from greenroom.actors.runtime.supervisor.role import Role
from greenroom.actors.runtime.supervisor.stage import Stage
from greenroom.messages.cast import Actor, Cue, Drain, Progress, Verdict
from greenroom.messages.control import Bill, Demand, Setup
from greenroom.messages.sessions import Nodes, Reach

_LAST_WORDS_S = 2.0  # For a gateway to tell its clients that their requests are cut.


class Doors:
    def __init__(self, stage: Stage, tasks: TaskGroup, setup: Setup) -> None:
        self.stage = stage
        self.casting = stage.gateways
        self.castings = [self.casting]
        self.role = Role(self, Actor.GATEWAY, Script(setup.implementation))
        self.companies: list[Company] = []  # Those that the gateways keep ledgers for.
        self.reach = Reach()  # What the newest gateway of a front last said.
        self._nodes: Nodes | None = None
        self._tasks = tasks
        self._setup = setup
        self._gateways: dict[Child, str] = {}  # With their implementations. All but the last are draining.
        self._demands: dict[Child, Demand] = {}

    @property
    def wanted(self) -> set[str]:
        return {model for demand in self._demands.values() for model in demand.models}

    @property
    def open(self) -> bool:
        return self.role.player in self._demands

    def show(self, bill: Bill) -> None:
        if bill != self._setup.bill:
            self._setup = replace(self._setup, bill=bill)
            for gateway in self._gateways:
                gateway.tell(bill)

    def direct(self, nodes: Nodes) -> None:
        """For a front. A gateway that drains is told too, since its streams may have to move."""
        if nodes != self._nodes:
            self._nodes = nodes
            for gateway in self._gateways:
                gateway.tell(nodes)

    def add(self, company: Company) -> None:
        """A gateway that drains is engaged too, since its requests may be waiting for this model."""
        self.companies.append(company)
        for gateway, implementation in self._gateways.items():
            company.engage(gateway, implementation)

    async def close(self, grace_s: float) -> None:
        self.role.closing = True
        for gateway in (gateways := list(self._gateways)):
            gateway.tell(Drain(grace_s))
        with anyio.move_on_after(grace_s + _LAST_WORDS_S):
            for gateway in gateways:
                await gateway.gone.wait()

    async def start_understudy(self, actor: Actor, script: Script) -> Child:
        setup = replace(self._setup, implementation=script.implementation)
        return await self.stage.children.start_understudy(setup, script)

    async def fork(self, understudy: Child, actor: Actor) -> Child:
        return await self.stage.children.fork(understudy, f"{actor}_standby")

    def cue(self, child: Child, actor: Actor) -> None:
        child.name = actor
        child.member = self.casting.seat(actor, child.address)
        self._gateways[child] = self.role.script.implementation
        child.tell(self._setup.bill)
        if self._nodes:
            child.tell(self._nodes)
        for company in self.companies:
            if not company.leaving:
                company.engage(child, self._gateways[child])
        child.tell(Cue(child.member.epoch))
        self._tasks.start_soon(self._listen, child)

    def let_finish(self, child: Child) -> bool:
        async def see_off_when_gone() -> None:
            await child.gone.wait()
            self.see_off(child, died=False)
            self.announce()

        child.tell(Drain())
        child.name = "gateway_draining"
        self._tasks.start_soon(see_off_when_gone)
        return True

    def see_off(self, child: Child, *, died: bool) -> None:
        assert child.member
        del self._gateways[child]
        self._demands.pop(child, None)
        self.casting.unseat(child.member)
        if died:
            self.casting.died(Actor.GATEWAY)
        for company in self.companies:
            company.see_off(child, died=died)

    def announce(self) -> None:
        for company in self.companies:
            company.announce()

    def verdict_on(self, child: Child) -> Verdict | None:
        """Where no cast could carry a canary, it is enough that the gateway takes clients."""
        if sound := self._sound():
            return next(filter(None, (company.verdict_on(child) for company in sound)), None)
        return Verdict(0) if child in self._demands else None

    def _sound(self) -> list[Company]:
        return [company for company in self.companies if not (company.leaving or company.casting.problem)]

    async def _listen(self, gateway: Child) -> None:
        while (news := await gateway.link.receive()) and gateway in self._gateways:
            if isinstance(news, Demand):
                if not self._sound():
                    self.casting.hear(Progress())
                self._demands[gateway] = news
                self.stage.changed()
            elif isinstance(news, Reach) and gateway is self.role.player:
                self.reach = news
                self.stage.changed()
