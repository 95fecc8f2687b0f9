"""All that changes in the scheduler."""

import msgspec

from greenroom.actors.scheduler.account import Account
from greenroom.actors.scheduler.forecast import Forecast
from greenroom.actors.scheduler.queue import Queue
from greenroom.actors.scheduler.residency import ResidencyState
from greenroom.actors.scheduler.track import Track
from greenroom.messages.requests import DraftCounts
from greenroom.messages.steps import Step


class SchedulerState(msgspec.Struct):
    accounts: list[Account] = []  # For each pool.
    forecast: Forecast = msgspec.field(default_factory=Forecast)
    queue: Queue = msgspec.field(default_factory=Queue)
    residency: ResidencyState = msgspec.field(default_factory=ResidencyState)
    running: list[Track] = []  # In order of seniority.
    in_flight: list[Step] = []
    encoded: dict[str, int] = {}  # The pieces of media that the executor has, and their tokens.
    solos_first: bool = True  # They get every other step.
    steps: int = 0
    collected_step: int = 0
    admissions: int = 0
    preemptions: int = 0
    computed_tokens: int = 0
    drafts: DraftCounts = DraftCounts()
