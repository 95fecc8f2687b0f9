"""The steps that are launched and not yet answered. They land in the order of their launch."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from greenroom.actors.executor.lane import Lane
from greenroom.actors.runtime.backstage import Backstage
from greenroom.messages.backstage import Landed
from greenroom.messages.cast import Suspect
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Sampled, Step

_MOST_SUSPECTS = 2000  # What a board holds. Only sequences that have left can make them more than the seats.


class Flight(msgspec.Struct):
    step: Step
    ticket: int
    departed: list[str] = []  # The sequences that have ended or left since, whose results no longer count.
    fences: list[int] = []  # The tickets of those that came while it was the latest.
    sampled: Sampled | None = None  # Set once it has been waited for.

    def results(self) -> Sampled:
        """Those that still count."""
        assert self.sampled
        if not self.departed:
            return self.sampled
        departed = set(self.departed)
        return Sampled(
            self.step.number,
            tuple([sample for sample in self.sampled.samples if sample.id not in departed]),
            tuple([scores for scores in self.sampled.scores if scores.id not in departed]),
            tuple([sample for sample in self.sampled.further if sample.id not in departed]),
        )


class Flights:
    def __init__(self, flights: list[Flight], lanes: Mapping[str, Lane], plan: Plan, backstage: Backstage) -> None:
        self._flights = flights
        self._lanes = lanes
        self._backstage = backstage
        self._has_stages = plan.layout.pipeline > 1
        # With a step for each stage, nothing is lost by waiting for the oldest. One CPU has finished its step already.
        self.most = plan.layout.pipeline if plan.overlaps or self._has_stages else 0
        self._waits: dict[int, Callable[[], Sampled]] = {}  # By ticket.
        self._suspects: dict[str, Suspect] | None = None

    def add(self, step: Step, ticket: int, wait: Callable[[], Sampled]) -> Flight:
        """With stages, a Landed follows."""
        self._waits[ticket] = self._backstage.watch(wait, Landed(ticket)) if self._has_stages else wait
        self._flights.append(flight := Flight(step, ticket))
        self._suspects = None
        return flight

    def count_after(self, ticket: int) -> int:
        return sum(flight.ticket > ticket for flight in self._flights)

    def forget(self, lane_id: str) -> None:
        for flight in self._flights:
            flight.departed.append(lane_id)

    def void_fences(self) -> None:
        for flight in self._flights:
            flight.fences.clear()

    def wait_for(self, flight: Flight) -> Sampled:
        if flight.sampled is None:
            flight.sampled = self._waits.pop(flight.ticket)()
        return flight.sampled

    def wait_for_all(self) -> None:
        for flight in self._flights:
            self.wait_for(flight)

    def take_oldest(self) -> Flight:
        """Waits for it."""
        self.wait_for(self._flights[0])
        self._suspects = None
        return self._flights.pop(0)

    def suspects(self, others: Sequence[Suspect], next_step: Step | None = None) -> Sequence[Suspect]:
        """Any of their sequences may be the one that brings down a device, at any moment until it has landed."""
        if next_step:
            flying = self._suspects_in([*[flight.step for flight in self._flights], next_step])
        elif self._flights:
            flying = self._suspects = self._suspects or self._suspects_in([flight.step for flight in self._flights])
        else:
            return others
        return [*flying.values(), *[other for other in others if other.id not in flying]][:_MOST_SUSPECTS]

    def _suspects_in(self, steps: list[Step]) -> dict[str, Suspect]:
        suspects: dict[str, Suspect] = {}
        for step in steps:
            for run in step.runs:
                earlier, lane = suspects.get(run.id), self._lanes.get(run.id)
                last = max(run.start + run.count - 1, lane.computed if lane else 0)  # Drafts may have moved it on.
                suspects[run.id] = Suspect(run.id, earlier.first if earlier else run.start, last)
        return suspects
