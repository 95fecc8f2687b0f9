"""From the model that a request names to the desk of its cast."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.desk import Desk
from greenroom.messages.model import Task


class Reception:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    @asynccontextmanager
    async def desk(self, model: str, *tasks: Task) -> AsyncIterator[Desk]:
        """Waits until the model is loaded, and keeps it so. It is a 400 unless it does one of the tasks."""
        self._desk.catalog.find(model)
        if self._desk.plan.model.task not in tasks:
            raise ApiError(f"This route needs a model that can {' or '.join(tasks)}.", "model")
        yield self._desk
