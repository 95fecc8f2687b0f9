"""Which tokens run in the next step."""

from greenroom.actors.scheduler.core import Scheduler

__all__ = ["Scheduler"]
