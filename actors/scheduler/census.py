"""What the scheduler reports of itself. No decision depends on it."""

from itertools import chain

from greenroom.actors.scheduler.state import SchedulerState
from greenroom.actors.scheduler.track import Track
from greenroom.messages.model import Pool
from greenroom.messages.requests import Load
from greenroom.messages.steps import Sampled, Step


def count_step(state: SchedulerState, step: Step, sampled: Sampled) -> None:
    state.computed_tokens += sum([run.count for run in step.runs]) + len(sampled.further)
    if sampled.drafts:
        state.drafts = state.drafts.add(sampled.drafts)


def load_of(state: SchedulerState) -> Load:
    waiting = list(chain(state.queue.tracks(), *state.residency.lobby.values()))
    return Load(
        running=len(state.running),
        waiting=len(waiting),
        used_pages=len(state.accounts[Pool.PAGES].users),
        used_slots=len(state.accounts[Pool.SLOTS].users),
        preemptions=state.preemptions,
        computed_tokens=state.computed_tokens,
        running_adapters=_adapter_names(state.running),
        waiting_adapters=_adapter_names(waiting),
        drafts=state.drafts,
    )


def _adapter_names(tracks: list[Track]) -> tuple[str, ...]:
    return tuple(sorted({adapter.name for track in tracks if (adapter := track.sequence.job.adapter)}))
