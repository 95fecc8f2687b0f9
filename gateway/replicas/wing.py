"""The replicas of one role, and which of them gets a job."""

from collections import OrderedDict
from collections.abc import Hashable

from greenroom.gateway.replicas.policies import Policy
from greenroom.gateway.replicas.replica import Replica
from greenroom.messages.requests import Job

_MOST_HOMES = 4096


class Wing:
    """Kin are requests that should share a cache. They go where the first of them went, for as long as that is fit."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.fit: list[Replica] = []  # Those that no replica of either role is fitter than.
        self._homes: OrderedDict[Hashable, Replica] = OrderedDict()

    def home_of(self, kin: Hashable) -> Replica | None:
        home = self._homes.get(kin)
        return home if home and self.fit and home.fitness is self.fit[0].fitness else None

    def house(self, kin: Hashable, job: Job, *, borrows: bool = False) -> Replica:
        choose = self.policy.choose_borrower if borrows else self.policy.choose
        self._homes[kin] = home = self.home_of(kin) or choose(job, self.fit)
        self._homes.move_to_end(kin)
        if len(self._homes) > _MOST_HOMES:
            self._homes.popitem(last=False)
        return home

    def forget(self, replica: Replica) -> None:
        self.policy.forget(replica)
        self._homes = OrderedDict((kin, home) for kin, home in self._homes.items() if home is not replica)
