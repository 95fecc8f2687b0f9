"""Spreads the work over as many steps as there are stages, so that each stage has one."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from greenroom.actors.scheduler.state import SchedulerState
from greenroom.actors.scheduler.track import Track
from greenroom.messages.plan import Plan

# Those that may share a step, in the order of their line-up, and its budget of tokens.
Cohort = tuple[list[Track], int]


def cohorts_for(plan: Plan, state: SchedulerState) -> Callable[[list[Track]], Iterable[Cohort]]:
    """Returns what gives a line-up's cohorts for the next step, in the order to try them."""
    if plan.layout.pipeline == 1:  # It comes to the same, in less time.
        return lambda tracks: ((tracks, plan.step_tokens),)
    return lambda tracks: ((cohort, _budget_for(cohort, plan)) for cohort in _spread(tracks, plan, state))


def _spread(tracks: list[Track], plan: Plan, state: SchedulerState) -> Iterator[list[Track]]:
    """Those that can run in the next step without holding up a stage.

    A token is picked on the last stage and needed on the first. So a stream runs again once its step is answered, or
    once every other stage has been given a step since. No step then holds up the next while a stage is idle.

    The quotas of any `stages` steps in a row add up to all the streams. One that is over a quota takes the next
    step, so they even out again within a round of any change.
    """
    stages, step = plan.layout.pipeline, state.steps + 1
    latest = step - min(stages, len(state.in_flight) + 1)
    ready = [track for track in tracks if track.picking_step <= latest]
    quota = max(1, (len([track for track in tracks if track.gap == 1]) + step % stages) // stages)
    if len(ready) > quota:
        streams = sorted((track for track in ready if track.gap == 1), key=attrgetter("picking_step"))
        if surplus := set(streams[quota:]):
            yield [track for track in ready if track not in surplus]
    yield ready  # Those within the quota may all lack pages, which only a sequence ahead of them can preempt for.


def _budget_for(tracks: list[Track], plan: Plan) -> int:
    """Prompts that one step could hold are cut up too, or they would go through one stage at a time."""
    due_tokens = max(sum([track.gap for track in tracks]), plan.step_tokens)
    return min(plan.step_tokens, len(tracks) + due_tokens // plan.layout.pipeline)
