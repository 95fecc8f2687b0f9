"""The processes that play one part together, as an executor's ranks do."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.supervisor.child import Child
from greenroom.messages.cast import Member

Item = TypeVar("Item")
Result = TypeVar("Result")


class Troupe:
    """It lasts as long as its shortest-lived member, and has gone once all have been reaped."""

    def __init__(self, members: Sequence[Child], tasks: TaskGroup) -> None:
        self.members = members
        self.gone = anyio.Event()
        self._fallen: list[Child] = []
        for member in members:
            member.peers = members
        tasks.start_soon(self._keep_together)

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def pid(self) -> int:
        return self.members[0].pid

    @property
    def member(self) -> Member | None:
        return self.members[0].member

    @property
    def alive(self) -> bool:
        return all(member.alive for member in self.members)

    @property
    def on_trial(self) -> bool:
        return self.members[0].on_trial

    @on_trial.setter
    def on_trial(self, on_trial: bool) -> None:
        for member in self.members:
            member.on_trial = on_trial

    @property
    def culprit(self) -> Child:
        """The first to crash, or else to end. A rank that has only lost a peer waits to be killed."""
        return min(self._fallen or self.members, key=lambda member: not member.own_fault)

    @property
    def own_fault(self) -> bool:
        return self.culprit.own_fault

    @property
    def fate(self) -> str:
        """Those that wait for a hung rank stand as still as it does, so a hang is put down to none."""
        culprit = self.culprit
        return f"{culprit.fate} in {culprit.rank}" if culprit.rank and not culprit.hung else culprit.fate

    def of_cast(self, number: int) -> list[Child]:
        return [member for member in self.members if member.cast == number]

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    async def _keep_together(self) -> None:
        async def see_out(member: Child) -> None:
            await member.gone.wait()
            self._fallen.append(member)
            member.peers = ()  # Or its board would hold a descriptor until the collector came.
            self.kill()

        await together(see_out, self.members)
        self.gone.set()


async def together(work: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result]:
    """The first StartError cancels the rest, and is raised."""
    results: dict[int, Result] = {}

    async def work_on(index: int, item: Item) -> None:
        results[index] = await work(item)

    try:
        async with anyio.create_task_group() as tasks:
            for index, item in enumerate(items):
                tasks.start_soon(work_on, index, item)
    except* StartError as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in sorted(results)]
