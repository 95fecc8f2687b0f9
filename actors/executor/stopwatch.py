"""Times steps for a core that has no clock. What it measures goes to the core as a message, so a journal has it."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from greenroom.messages.backstage import Lap, Timed

_LAPS_A_MESSAGE = 16


class Stopwatch:
    """A step's time runs from the answer before it to its own, so it has all that the streams wait for."""

    def __init__(self, tell: Callable[[Timed], None], steps_in_flight: int) -> None:
        self._tell = tell
        self._flying: deque[tuple[int, Lap]] = deque(maxlen=steps_in_flight)
        self._laps: list[Lap] = []
        self._passes = self._drafting_ns = self._answered_ns = 0

    @contextmanager
    def drafting(self, passes: int) -> Iterator[None]:
        started_ns = time.perf_counter_ns()
        yield
        self._drafting_ns += time.perf_counter_ns() - started_ns
        self._passes += passes

    def launched(self, step_number: int, lap: Lap | None) -> None:
        """`lap` is None for a step that is not to be timed."""
        if lap:
            self._flying.append((step_number, replace(lap, passes=self._passes, drafting_us=self._drafting_ns // 1000)))
        self._passes = self._drafting_ns = 0

    def answered(self, step_number: int) -> None:
        before_ns, self._answered_ns = self._answered_ns, time.perf_counter_ns()
        for number, lap in self._flying:
            if number == step_number and before_ns:
                rest_us = (self._answered_ns - before_ns) // 1000 - lap.drafting_us
                self._laps.append(replace(lap, rest_us=max(1, rest_us)))
        if len(self._laps) == _LAPS_A_MESSAGE:
            self._tell(Timed(tuple(self._laps)))
            self._laps = []
