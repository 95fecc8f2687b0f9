"""The KV managers' ferries, which carry a page at a time and at any pace. They check nothing, unlike real ones."""

from dataclasses import dataclass
from itertools import count

from greenroom.messages.cast import Actor
from greenroom.messages.handoff import Borrow, Fetch, Fetched, Lent, Returned
from tests.simulation.cellar import Cellar

STAGES = ("seek sent", "seek heard", "read sent", "read heard", "read under way", "read done")


@dataclass(eq=False)
class Crossing:
    ticket: int
    order: Fetch
    borrower: object  # A cast, as is the lender.
    process: object  # The borrower's KV manager.
    lender: object = None
    lending_process: object = None
    progress: str = "sent"

    @property
    def stage(self):
        return f"{'seek' if self.order.ask.seeks_for else 'read'} {self.progress}"


class Sea:
    """All that is on its way between a fleet's casts. A lender's address is its number."""

    def __init__(self, fleet):
        self.crossings = {}
        self.fault_odds = 0.0
        self._fleet = fleet
        self._tickets = count(1)

    def set_out(self, cast, process, order):
        crossing = Crossing(next(self._tickets), order, cast, process)
        crossing.lender = next((one for one in self._fleet.casts if str(one.replica.number) == order.address), None)
        self.crossings[crossing.ticket] = crossing
        cast.later(lambda: self._ask(crossing))

    def lent(self, lent):
        if crossing := self.crossings.get(lent.ticket):
            crossing.borrower.later(lambda: self._carry(crossing, lent, 0))

    def cut(self, *lost):
        """These casts or processes have gone."""
        for one in list(self.crossings.values()):
            if {one.borrower, one.process, one.lender, one.lending_process}.intersection(lost):
                self.end(one, Fetched(one.order.ticket, failed=True))

    def end(self, crossing, fetched):
        del self.crossings[crossing.ticket]
        self._fleet.events["transfers failed"] += fetched.failed
        crossing.borrower.tell_later(crossing.process, fetched)
        if crossing.lending_process:
            crossing.lender.tell_later(crossing.lending_process, Returned(crossing.ticket))

    def _ask(self, crossing):
        if crossing.ticket not in self.crossings:
            return
        process = crossing.lender and crossing.lender.player(Actor.KV_MANAGER)
        if process and process.running and process.core.state.moored:
            crossing.lending_process, crossing.progress = process, "heard"
            crossing.lender.turn(process, Borrow(crossing.ticket, crossing.order.ask))
        else:
            self.end(crossing, Fetched(crossing.order.ticket, failed=True))

    def _carry(self, crossing, lent, index):
        order, groups = crossing.order, self._fleet.plan.model.cache_groups
        if crossing.ticket not in self.crossings:
            return
        if crossing.progress == "done":
            self.end(crossing, Fetched(order.ticket, lent.found))
            return
        if self._fleet.rng.random() < self.fault_odds:
            for key, frame in zip(order.ask.keys, order.frames, strict=False):
                crossing.borrower.cellar.frames[groups[key[-1]].pool, frame] = None
            self.end(crossing, Fetched(order.ticket, failed=True))
            return
        crossing.progress = "under way" if index < len(lent.frames) else "done"
        if index < len(lent.frames):
            pool = groups[lent.found[index][-1]].pool
            crossing.borrower.cellar.frames[pool, order.frames[index]] = crossing.lender.cellar.frames[
                pool, lent.frames[index]
            ]
            self._fleet.events["pages carried"] += 1
        crossing.borrower.later(lambda: self._carry(crossing, lent, index + 1))


class Wharf(Cellar):
    def __init__(self, cast, sea):
        super().__init__(cast)
        self._sea = sea

    def deliver(self, process, order):
        if isinstance(order, Fetch):
            self._sea.set_out(self._world, process, order)
        elif isinstance(order, Lent):
            self._sea.lent(order)
        else:
            super().deliver(process, order)
