"""Grammars' masks that are made backstage: a sequence's first, and those that follow a slow one.

A sequence whose mask isn't ready for its step is paused, and the step goes on.
"""

from collections.abc import Callable, Mapping
from functools import partial

from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.steering import Steering
from greenroom.actors.runtime.backstage import Backstage
from greenroom.messages.backstage import Prepared
from greenroom.messages.cast import Suspect
from greenroom.messages.steps import Resume

_PROBATION_MASKS = 8  # After a slow mask, so many in a row must be quick before a step waits for one again.


class Masks:
    def __init__(
        self,
        lanes: Mapping[str, Lane],
        steerings: Mapping[str, Steering],
        backstage: Backstage,
        new_ticket: Callable[[], int],
        tell_scheduler: Callable[[Resume], None],
    ) -> None:
        self._lanes = lanes
        self._steerings = steerings
        self._backstage = backstage
        self._new_ticket = new_ticket
        self._tell_scheduler = tell_scheduler

    def join(self, lane_id: str) -> None:
        if self._lanes[lane_id].terms.rules.grammar:
            self._lanes[lane_id].backstage_masks = 1  # The first one compiles the grammar.
            self.prepare(lane_id)

    def prepare(self, lane_id: str) -> None:
        lane = self._lanes[lane_id]
        if lane.backstage_masks and not (lane.ticket or lane.awaited):
            lane.ticket = self._new_ticket()
            self._backstage.start(lane_id, lane.ticket, partial(self._steerings[lane_id].allowed, tuple(lane.tokens)))

    def pause(self, lane_id: str) -> None:
        """The scheduler has been told of the pause. The mask may have come since the step was launched."""
        self._lanes[lane_id].paused = True
        self._resume_if_ready(lane_id)

    def finish(self, prepared: Prepared) -> None:
        if (lane := self._lanes.get(prepared.id)) and lane.ticket == prepared.ticket:
            self._backstage.drop(lane.ticket)  # The steering has kept the mask.
            lane.ticket, lane.backstage_masks = 0, _PROBATION_MASKS if prepared.slow else lane.backstage_masks - 1
            self._resume_if_ready(prepared.id)

    def distrust(self, lane_id: str) -> None:
        """One of its masks has held up a step."""
        if (lane := self._lanes.get(lane_id)) and lane.terms.rules.grammar:
            lane.backstage_masks = _PROBATION_MASKS
            self.prepare(lane_id)

    def suspects(self) -> list[Suspect]:
        """Not those whose adapters are loading, as after every crash: a poison request would never be alone."""
        return [suspect for suspect in self._backstage.suspects() if suspect.id in self._lanes]

    def wait(self) -> None:
        self._backstage.wait_for(self._lanes[suspect.id].ticket for suspect in self.suspects())

    def _resume_if_ready(self, lane_id: str) -> None:
        lane = self._lanes[lane_id]
        if lane.paused and not lane.ticket:
            lane.paused = False
            self._tell_scheduler(Resume(lane_id))
