"""Spreads the work over as many steps as there are stages, so that each stage has one. One stage gets it all."""

from collections.abc import Iterator
from operator import attrgetter

from greenroom.actors.scheduler.track import Track
from greenroom.messages.config import Plan


def cohorts(tracks: list[Track], stages: int, step: int, steps_in_flight: int) -> Iterator[list[Track]]:
    """Those that may share this step, in the order to try them. Each keeps the order of `tracks`.

    A token is picked on the last stage and needed on the first. So a stream runs again once its step is answered, or
    once every other stage has been given a step since. No step then holds up the next while a stage is idle.

    The quotas of any `stages` steps in a row add up to all the streams. One that is over a quota takes the next
    step, so they even out again within a round of any change.
    """
    if stages == 1:  # It comes to the same.
        yield tracks
        return
    latest = step - min(stages, steps_in_flight + 1)
    ready = [track for track in tracks if track.picking_step <= latest]
    quota = max(1, (len([track for track in tracks if track.gap == 1]) + step % stages) // stages)
    if len(ready) > quota:
        streams = sorted((track for track in ready if track.gap == 1), key=attrgetter("picking_step"))
        if surplus := set(streams[quota:]):
            yield [track for track in ready if track not in surplus]
    yield ready  # Those within the quota may all lack pages, which only a sequence ahead of them can preempt for.


def budget_for(tracks: list[Track], plan: Plan) -> int:
    """Prompts that one step could hold are cut up too, or they would go through one stage at a time."""
    due_tokens = max(sum([track.gap for track in tracks]), plan.step_tokens)
    return min(plan.step_tokens, len(tracks) + due_tokens // plan.layout.pipeline)
