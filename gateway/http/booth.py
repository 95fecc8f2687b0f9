"""The front of one cast's ledger: it keeps a desk open at the reception for as long as that cast takes requests."""

import asyncio

from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.reception import Reception
from greenroom.messages.cast import STARTING, Drain, Roster
from greenroom.messages.wire import CoreMessage


class Booth:
    def __init__(self, desk: Desk, reception: Reception) -> None:
        self._desk = desk
        self._reception = reception
        self._started = asyncio.Event()
        self._dismissed = asyncio.Event()

    async def run(self) -> None:
        try:
            await self._started.wait()
            await self._reception.staff(self._desk, self._dismissed)
        finally:
            self._desk.exchange.close("The model has been unloaded.")

    def deliver(self, message: CoreMessage) -> None:
        if isinstance(message, Drain):
            self._dismissed.set()
        elif isinstance(message, Roster) and message.problem != STARTING:
            self._started.set()
        self._desk.exchange.deliver(message)
