"""One cast, as a router sees it."""

from dataclasses import dataclass, field
from enum import IntEnum, auto

from greenroom.actors.runtime.core import Submit
from greenroom.messages.cast import Roster
from greenroom.messages.plan import Plan


class Fitness(IntEnum):
    """A request goes to a replica of the first of these that there is."""

    SERVING = auto()
    DRAINING = auto()
    STALLED = auto()  # What it is given will wait for seconds.
    BROKEN = auto()  # What it is given will be refused.


@dataclass(eq=False)
class Replica:
    number: int
    plan: Plan
    submit: Submit  # To its ledger.
    roster: Roster = field(default_factory=Roster)
    draining: bool = False
    gateways: int = 1  # That send it requests, this one included.
    encoding: set[str] = field(default_factory=set)  # The requests that it only tokenizes.
    running: set[str] = field(default_factory=set)  # Those that it is to answer.
    lending: set[str] = field(default_factory=set)  # Those whose pages another is yet to fetch from it.
    letters_to: int = 0  # If it is on another machine. These are for the web page.
    letters_from: int = 0

    @property
    def load(self) -> int:
        return len(self.running)

    @property
    def idle(self) -> bool:
        return not (self.encoding or self.running or self.lending)

    @property
    def prefills(self) -> bool:
        return self.plan.tiering.role == "prefill"

    @property
    def fitness(self) -> Fitness:
        if self.roster.problem:
            return Fitness.BROKEN
        if self.roster.stalled:
            return Fitness.STALLED
        return Fitness.DRAINING if self.draining else Fitness.SERVING
