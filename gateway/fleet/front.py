"""A front's gateway: HTTP as ever, with sessions in place of ledgers."""

import asyncio
import math
import secrets
from collections.abc import Callable
from functools import partial

import structlog

from greenroom.actors.runtime.core import SharedFront
from greenroom.gateway.actor import Gateway, HttpFront
from greenroom.gateway.fleet.files import read_content
from greenroom.gateway.fleet.fleet import Fleet
from greenroom.gateway.fleet.line import BEAT_S, patience_beats
from greenroom.gateway.fleet.sockets import connect
from greenroom.gateway.fleet.survey import survey
from greenroom.gateway.http.booth import Booth
from greenroom.gateway.replicas.replica import Replica
from greenroom.messages.cast import Drain
from greenroom.messages.control import Bill, Demand, Setup
from greenroom.messages.sessions import Nodes, Reach

log = structlog.get_logger()

_SURVEY_DELAY_S = 0.02  # A survey looks at every replica, and changes come in crowds.
_POLL_S = 0.01


class FrontGateway(Gateway):
    @classmethod
    def shared_front(cls, setup: Setup, tell: Callable[[Demand | Reach], None]) -> SharedFront:
        return FleetFront(setup, tell)


class FleetFront(HttpFront):
    def __init__(self, setup: Setup, tell: Callable[[Demand | Reach], None]) -> None:
        super().__init__(setup, tell)
        self._models = {options.name: options for options in setup.models or [setup.options]}
        self._tell = tell
        self._bill = setup.bill
        self._reach = Reach()
        self._survey_due = False
        self._fingerprints: dict[str, str] = {}  # Each model's latest.
        self._loop = asyncio.get_running_loop()
        self._failed: asyncio.Future[None] = self._loop.create_future()
        self._fleet = Fleet(
            partial(connect, self._failed),
            partial(read_content, self.contents),
            self._welcome_remote,
            self._survey_soon,
            first_call=secrets.randbits(62),
            patience_beats=patience_beats(setup.options.hang_timeout),
            return_beats=math.ceil(setup.options.load_timeout / BEAT_S),
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            beating = tasks.create_task(self._keep_beating())
            await self._find_feet()
            await super().run()
            beating.cancel()
        for call in self._fleet.calls.values():
            call.close()
        await asyncio.sleep(_POLL_S)

    def hear(self, news: Bill | Drain | Nodes) -> None:
        if isinstance(news, Nodes):
            self._fleet.direct(news.nodes)
        elif isinstance(news, Bill):
            self._bill = news
            self._survey_soon()
        else:
            super().hear(news)

    def _welcome_remote(self, replica: Replica) -> Booth:
        name, fingerprint = replica.plan.served_name, replica.plan.fingerprint
        if (other := self._fingerprints.get(name, fingerprint)) != fingerprint:
            reason = "a replica has another fingerprint than the last: no stream can pass between them"
            log.warning(reason, replica=replica.number, fingerprint=fingerprint, other=other)
        self._fingerprints[name] = fingerprint
        return self.booth(replica, self._models[name], name if len(self._models) > 1 else "")

    async def _find_feet(self) -> None:
        """A gateway that takes another's place would tell its first clients that all is still starting."""
        deadline_s = self._loop.time() + BEAT_S
        while self._loop.time() < deadline_s and not all(call.remotes for call in self._fleet.calls.values()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self._survey()

    async def _keep_beating(self) -> None:
        while not (await asyncio.wait([self._failed], timeout=BEAT_S))[0]:
            self._fleet.beat()
        await self._failed

    def _survey_soon(self) -> None:
        if not self._survey_due:
            self._survey_due = True
            self._loop.call_later(_SURVEY_DELAY_S, self._survey)

    def _survey(self) -> None:
        self._survey_due = False
        if (reach := survey(self._fleet, self._bill, self._reach)) != self._reach:
            self._reach = reach
            super().hear(reach.bill)
            self._tell(reach)
