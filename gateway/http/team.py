"""The replicas of one model that have one fingerprint, and so can share a desk and finish each other's requests."""

import asyncio
from collections.abc import Callable

from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.replicas.replica import Replica

_POLL_S = 0.02
_LAST_WORD_S = 2.0  # If it is the server that has gone, this process ends sooner, and its streams can be resumed.


class Team:
    """It keeps its desk open at the reception for as long as any of its replicas takes new requests."""

    def __init__(self, desk: Desk, reception: Reception) -> None:
        self.router = desk.exchange.router
        self._exchange = desk.exchange
        self._leaving: set[Replica] = set()
        self._dismissed = asyncio.Event()
        self._staffing = asyncio.create_task(reception.staff(desk, self._dismissed))

    async def drain(self, replica: Replica) -> None:
        """Returns once it isn't needed. The last ones stay for those who are at the desk, and have yet to ask."""
        self.router.drain(replica)
        self._leaving.add(replica)
        self._dismiss_if_none_stays()
        while not (self._staffing.done() or (replica.idle and not self._dismissed.is_set())):
            await asyncio.wait([self._staffing], timeout=_POLL_S)

    def remove(self, replica: Replica) -> None:
        self.router.remove(replica)
        self._leaving.discard(replica)
        self._dismiss_if_none_stays()
        if not self.router.replicas:
            self._exchange.close(reason := "The model has been unloaded.")
            asyncio.get_running_loop().call_later(_LAST_WORD_S, self._exchange.cut_short, reason)

    @property
    def open(self) -> bool:
        return not self._dismissed.is_set()

    def _dismiss_if_none_stays(self) -> None:
        if self._leaving.issuperset(self.router.replicas):
            self._dismissed.set()


class Teams:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception
        self._teams: dict[tuple[str, str], Team] = {}

    def join(self, replica: Replica, make_desk: Callable[[], Desk]) -> Team:
        self._teams = {key: team for key, team in self._teams.items() if team.open}
        key = replica.plan.served_name, replica.plan.fingerprint
        if key not in self._teams:
            self._teams[key] = Team(make_desk(), self._reception)
        self._teams[key].router.join(replica)
        return self._teams[key]
