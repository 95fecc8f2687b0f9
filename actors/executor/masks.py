"""Grammars' masks that are made backstage: a sequence's first, and those that follow a slow one."""

from collections.abc import Callable, Mapping
from functools import partial

from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.steering import Steering
from greenroom.actors.runtime.backstage import Backstage
from greenroom.messages.backstage import Prepared
from greenroom.messages.cast import Suspect

_PROBATION_MASKS = 8  # After a slow mask, so many in a row must be quick before a step waits for one again.


class Masks:
    def __init__(
        self,
        lanes: Mapping[str, Lane],
        steerings: Mapping[str, Steering],
        backstage: Backstage,
        new_ticket: Callable[[], int],
    ) -> None:
        self._lanes = lanes
        self._steerings = steerings
        self._backstage = backstage
        self._new_ticket = new_ticket

    def prepare(self, lane_id: str) -> None:
        lane = self._lanes[lane_id]
        if lane.backstage_masks and not (lane.ticket or lane.awaited):
            lane.ticket = self._new_ticket()
            self._backstage.start(lane_id, lane.ticket, partial(self._steerings[lane_id].allowed, tuple(lane.tokens)))

    def finish(self, prepared: Prepared) -> None:
        lane = self._lanes[prepared.id]
        self._backstage.drop(lane.ticket)  # The steering has kept the mask.
        lane.ticket, lane.backstage_masks = 0, _PROBATION_MASKS if prepared.slow else lane.backstage_masks - 1

    def distrust(self, lane_id: str) -> None:
        """One of its masks has held up a step."""
        self._lanes[lane_id].backstage_masks = _PROBATION_MASKS
        self.prepare(lane_id)

    def suspects(self) -> list[Suspect]:
        """Not those whose adapters are loading, as after every crash: a poison request would never be alone."""
        return [suspect for suspect in self._backstage.suspects() if suspect.id in self._lanes]

    def wait(self) -> None:
        self._backstage.wait_for(self._lanes[suspect.id].ticket for suspect in self.suspects())
