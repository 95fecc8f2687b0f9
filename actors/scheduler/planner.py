"""Plans steps: which sequences run, how far, and on which pages."""

from collections.abc import Callable

from greenroom.actors.scheduler.allocator import Allocator
from greenroom.actors.scheduler.budget import divide, line_ups
from greenroom.actors.scheduler.cohorts import cohorts_for
from greenroom.actors.scheduler.headroom import Headroom
from greenroom.actors.scheduler.spans import spend
from greenroom.actors.scheduler.state import SchedulerState
from greenroom.actors.scheduler.track import Stage, Track
from greenroom.messages.media import unsplit
from greenroom.messages.model import PAGE_TOKENS, pages_for
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Collect, Join, Pages, Run, Step


class Planner:
    def __init__(
        self,
        plan: Plan,
        state: SchedulerState,
        allocator: Allocator,
        tell_executor: Callable[[Join | Step | Collect], None],
        preempt: Callable[[Track], None],
    ) -> None:
        self._plan = plan
        self._state = state
        self._allocator = allocator
        self._tell_executor = tell_executor
        self._preempt = preempt
        self._cohorts = cohorts_for(plan, state)
        self._steps_in_flight = plan.steps_in_flight
        self._headroom = Headroom(plan, state, allocator)

    def plan_steps(self) -> None:
        state = self._state
        while len(state.in_flight) < self._steps_in_flight and (runs := self._plan_runs()):
            solo = next(iter(runs)).solo
            state.steps, state.solos_first = state.steps + 1, not solo
            self._headroom.add_to(runs)
            state.in_flight.append(step := Step(state.steps, tuple(runs.values()), solo))
            self._tell_executor(step)
        if self._plan.overlaps and len(state.in_flight) == 1 and state.collected_step < state.steps:
            state.collected_step = state.steps
            self._tell_executor(Collect())

    def _plan_runs(self) -> dict[Track, Run]:
        plan, state = self._plan, self._state
        behind = [track for track in state.running if track.gap]
        for line_up in line_ups(behind, solos_first=state.solos_first):
            for tracks, budget_tokens in self._cohorts(line_up):
                shares = divide(tracks[: plan.step_sequences], budget_tokens, state.queue.turn)
                if runs := spend(plan, state, shares, self._plan_run):
                    return runs
        return {}

    def _plan_run(self, track: Track, count: int) -> Run | None:
        start = track.planned
        new_pages: Pages = ()
        if not track.first_step or start + count > len(track.tables[0]) * PAGE_TOKENS:
            count, new_pages = self._provide_for(track, count)
            if not count:
                return None
        track.planned += count
        track.gap -= count
        if not track.gap:  # This run will sample a token.
            track.gap, track.picking_step = int(track.planned < track.limit), self._state.steps + 1
        return Run(track.id, start, count, new_pages)

    def _provide_for(self, track: Track, count: int) -> tuple[int, Pages]:
        """Find pages for a run, and have the executor know its sequence. Returns how much of the run can be done."""
        if not track.gap:  # Preempted a moment ago, for a run earlier in this step.
            return 0, ()
        if self._allocator.is_too_far_ahead(track, self._state.running):
            return 0, ()
        start, old_pages, count = track.planned, track.pages, self._allocator.cut(track, count)
        self._make_room_for(track, pages_for(unsplit(track.spans, start + 1)[1]) - old_pages)
        # A prompt can wait for the next lease. A stream would miss a step.
        reserve = sum(other.is_at_page_end for other in self._state.running) if count > 1 else 0
        pages = old_pages + self._allocator.afford(pages_for(start + count) - old_pages, reserve)
        count = max(0, unsplit(track.spans, min(start + count, pages * PAGE_TOKENS))[0] - start)
        new_pages = self._allocator.grow(track, pages_for(start + count) - old_pages)
        if count and not track.first_step:
            join = Join(track.id, tuple(track.tokens), start, track.page_range(0, old_pages), track.terms)
            self._tell_executor(join)
            track.move(Stage.JOINED, first_step=self._state.steps + 1)
        return count, new_pages

    def _make_room_for(self, track: Track, entries: int) -> None:
        """Preempt from the back, but never a sequence ahead of this one: so the first always advances."""
        if not self._allocator.lacks(entries):
            return
        for victim in reversed(self._state.running[self._state.running.index(track) + 1 :]):
            if victim.pages and self._allocator.lacks(entries):
                self._preempt(victim)
