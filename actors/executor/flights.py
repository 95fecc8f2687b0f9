"""The steps that are launched and not yet answered. They land in the order of their launch."""

from collections.abc import Callable, Iterable, Mapping

import msgspec

from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.passes import Results, report
from greenroom.messages.cast import Suspect
from greenroom.messages.steps import Sampled, Step


class Flight(msgspec.Struct):
    step: Step
    ticket: int
    departed: list[str] = []  # The sequences that have ended or left since, whose results no longer count.
    fences: list[int] = []  # The tickets of those that came while it was the latest.
    sampled: Sampled | None = None  # Set once it has been waited for.


class Flights:
    def __init__(self, flights: list[Flight], lanes: Mapping[str, Lane]) -> None:
        self._flights = flights
        self._lanes = lanes
        self._waits: dict[int, Callable[[], Results]] = {}  # By ticket.
        self._suspects: dict[str, Suspect] | None = None

    def add(self, flight: Flight, wait: Callable[[], Results]) -> None:
        self._flights.append(flight)
        self._waits[flight.ticket], self._suspects = wait, None

    def wait_for(self, flight: Flight) -> Sampled:
        if flight.sampled is None:
            flight.sampled = report(flight.step.number, self._waits.pop(flight.ticket)())
        return flight.sampled

    def wait_for_all(self) -> None:
        for flight in self._flights:
            self.wait_for(flight)

    def take_oldest(self) -> Flight:
        """Waits for it."""
        self.wait_for(self._flights[0])
        self._suspects = None
        return self._flights.pop(0)

    def suspects(self, next_step: Step | None = None) -> dict[str, Suspect]:
        """Any of their sequences may be the one that brings down a device, at any moment until it has landed."""
        if next_step:
            return self._suspects_in([*(flight.step for flight in self._flights), next_step])
        if self._suspects is None:
            self._suspects = self._suspects_in(flight.step for flight in self._flights)
        return self._suspects

    def _suspects_in(self, steps: Iterable[Step]) -> dict[str, Suspect]:
        suspects: dict[str, Suspect] = {}
        for step in steps:
            for run in step.runs:
                earlier, lane = suspects.get(run.id), self._lanes.get(run.id)
                last = max(run.start + run.count - 1, lane.computed if lane else 0)  # Drafts may have moved it on.
                suspects[run.id] = Suspect(run.id, earlier.first if earlier else run.start, last)
        return suspects
