"""The KV manager's I/O, of which a cast may have none."""

import anyio

from greenroom.actors.kv_manager.ferry import Ferry
from greenroom.actors.kv_manager.publisher import Publisher
from greenroom.actors.kv_manager.tiers import Porter
from greenroom.actors.runtime.core import Front, Submit
from greenroom.messages.control import Setup
from greenroom.messages.plan import Plan
from greenroom.messages.wire import CoreMessage


class Fronts:
    """Each passes over the messages that are the others'."""

    def __init__(self, setup: Setup, plan: Plan, submit: Submit) -> None:
        self._fronts: list[Front] = [Porter.open(setup, plan, submit)] if plan.tiering else []
        if plan.tiering.role:
            self._fronts.append(Ferry(setup, plan, submit))
        if (config := setup.options.kv_events_config) and config.endpoints(setup.replica):
            self._fronts.append(Publisher(config, setup, submit))

    def __bool__(self) -> bool:
        return bool(self._fronts)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for front in self._fronts:
                tasks.start_soon(front.run)

    def deliver(self, message: CoreMessage) -> None:
        for front in self._fronts:
            front.deliver(message)
