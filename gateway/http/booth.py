"""The front of one cast's ledger: it has the cast in a team from its first canary until it has drained."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from greenroom.gateway.http.team import Team
from greenroom.gateway.metrics import Readings
from greenroom.gateway.replicas.replica import Replica
from greenroom.messages.cast import STARTING, Drain, Roster
from greenroom.messages.requests import Census, Delta, Encoded, Failed, Load
from greenroom.messages.tiers import Tallies
from greenroom.messages.wire import CoreMessage

_CENSUS_PATIENCE_S = 0.5


class Booth:
    def __init__(self, replica: Replica, join: Callable[[], Team], staffed: list["Booth"]) -> None:
        """It is in `staffed` while it is in a team."""
        self.replica = replica
        self._join = join
        self._staffed = staffed
        self._team: Team | None = None
        self.readings = Readings(replica.plan, replica.number)
        self._dismissed = asyncio.Event()
        self._counted = asyncio.Event()
        self._tallied = asyncio.Event()

    async def run(self) -> None:
        try:
            await self._dismissed.wait()
            if self._team:
                await self._team.drain(self.replica)
        finally:
            self.close()

    def shun(self) -> None:
        """For a replica on another machine, which is the one to say when it has drained."""
        if self._team:
            self._team.router.drain(self.replica)
        else:
            self.replica.draining = True

    def close(self) -> None:
        if self._team:
            self._staffed.remove(self)
            self._team.remove(self.replica)

    def deliver(self, message: CoreMessage) -> None:
        match message:
            case Delta() | Encoded() | Failed() if self._team:
                self._team.router.hear(self.replica, message)
            case Roster():
                self.readings.roster = self.replica.roster = message
                if self._team:
                    self._team.router.hear(self.replica, message)
                elif message.problem != STARTING:
                    self._team = self._join()
                    self._staffed.append(self)
            case Drain():
                self._dismissed.set()
            case Load():
                self.readings.load = message
                self._counted.set()
            case Tallies():
                self.readings.tallies = message
                self._tallied.set()

    async def take_census(self) -> Readings:
        """While an actor is being replaced, its last answer stands."""
        if self in self._staffed:
            self._counted.clear()
            self._tallied.clear()
            self.replica.submit(Census())
            with suppress(TimeoutError):
                async with asyncio.timeout(_CENSUS_PATIENCE_S):
                    await self._counted.wait()
                    await self._tallied.wait()
        return self.readings
