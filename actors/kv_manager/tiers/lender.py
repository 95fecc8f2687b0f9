"""The way out, to a replica that decodes. Only frames of the host tier are lent.

So a borrower holds no page of the device, and gets only copies that the saver has seen through a fence.
"""

from collections.abc import Container
from itertools import takewhile

import msgspec

from greenroom.actors.kv_manager.tiers.depot import Depot
from greenroom.actors.kv_manager.tiers.saver import Saver
from greenroom.messages.handoff import Ask, Borrow, Lent
from greenroom.messages.model import Pool


class Loan(msgspec.Struct):
    ask: Ask
    frames: dict[bytes, int] = {}
    hurried: bool = False
    answered: bool = False


class Lender:
    def __init__(self, loans: dict[int, Loan], depot: Depot, saver: Saver) -> None:
        self._loans = loans
        self._depot = depot
        self._saver = saver

    def borrow(self, borrow: Borrow) -> None:
        self._loans[borrow.ticket] = Loan(borrow.ask)

    def take_back(self, ticket: int) -> None:
        for key, frame in self._loans.pop(ticket).frames.items():
            self._depot.hosts[self._depot.pool_of(key)].give_back([frame])

    def advance(self, holders: Container[str]) -> None:
        """A borrower's question may overtake its request's last Commit, which comes before the Release."""
        for ticket, loan in self._loans.items():
            if loan.answered or loan.ask.seeks_for in holders:
                continue
            if lent := self._seek(ticket, loan) if loan.ask.seeks_for else self._gather(ticket, loan):
                loan.answered = True
                self._depot.tell(lent)

    def frames(self, pool: Pool) -> list[int]:
        pairs = (pair for loan in self._loans.values() for pair in loan.frames.items())
        return [frame for key, frame in pairs if self._depot.pool_of(key) is pool]

    def _seek(self, ticket: int, loan: Loan) -> Lent | None:
        """It waits for the last pages to be copied, since a borrower's other restores would wait behind a read."""
        depot, keys = self._depot, loan.ask.keys
        if any(map(self._saver.is_copying, reversed(keys))):
            return None
        return Lent(ticket, tuple(key for key in keys if depot.on_host(key) or depot.on_device(key)))

    def _gather(self, ticket: int, loan: Loan) -> Lent | None:
        depot, keys = self._depot, loan.ask.keys
        for key in keys:
            if key not in loan.frames and depot.on_host(key):
                [loan.frames[key]] = depot.hosts[depot.pool_of(key)].lend([key])
        found = tuple(takewhile(loan.frames.__contains__, keys))
        if rest := keys[len(found) :]:  # The host has had to evict them.
            if not loan.hurried:
                loan.hurried = True
                self._saver.hurry(rest)
            if self._saver.is_copying(rest[0]):
                return None
        depot.state.peer_traffic.written_bytes += sum(depot.plan.unit_bytes[depot.pool_of(key)] for key in found)
        return Lent(ticket, found, tuple(loan.frames[key] for key in found))
