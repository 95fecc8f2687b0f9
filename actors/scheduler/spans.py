"""What a prompt's spans ask of a step: the tower's budget, and an overdraft for a span that can't be split."""

from collections.abc import Callable, Iterator
from operator import attrgetter

from greenroom.actors.scheduler.state import SchedulerState
from greenroom.actors.scheduler.track import Track
from greenroom.messages.media import Span, make_room, spans_within
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Run

Shares = dict[Track, int]
PlanRun = Callable[[Track, int], Run | None]  # Of so many tokens, or as many as there are pages for.

_spans_of = attrgetter("spans")


class Purse:
    """What one step may still spend. Its first piece is always afforded, and so is its first overdraft."""

    def __init__(self, plan: Plan, encoded: dict[str, int]) -> None:
        """`encoded` is what the executor will have in its cache. If that is wrong, only a step's length is."""
        self._plan = plan
        self._encoded = encoded
        self._used: dict[str, Span] = {}
        self._patches = 0
        self._reserved: dict[Track, int] = {}
        self._overdraft_tokens = plan.most_step_tokens - plan.step_tokens

    def first_cost(self, track: Track, share: int) -> int:
        """The patches of the first piece that a share would have to encode."""
        spans = spans_within(track.spans, track.planned, track.planned + share)
        return next(filter(None, map(self._cost, spans)), 0)

    def reserve(self, track: Track, share: int) -> None:
        self._reserved[track] = self.first_cost(track, share)

    def buy(self, track: Track, share: int, plan_run: PlanRun) -> Run | None:
        count = self._fit(track, share)
        if run := plan_run(track, count) if count else None:
            self._pay(track, run.start, share)
        return run

    def close(self) -> None:
        make_room(self._encoded, self._used.values(), self._plan.encoded_tokens)

    def _fit(self, track: Track, count: int) -> int:
        """Lengthens or shortens a share, to a run that the step can afford."""
        self._reserved.pop(track, None)
        start, end, patches = track.planned, track.planned + count, self._patches + sum(self._reserved.values())
        for span in spans_within(track.spans, start, end):
            cost, excess_tokens = self._cost(span), span.end - end if span.whole else 0
            is_dear = cost and patches and patches + cost > self._plan.step_patches
            if is_dear or excess_tokens > self._overdraft_tokens:
                return max(0, span.start - start)
            patches, count = patches + cost, count + max(0, excess_tokens)
        return count

    def _pay(self, track: Track, start: int, share: int) -> None:
        """For a run that has been planned."""
        self._overdraft_tokens -= max(0, track.planned - start - share)
        for span in spans_within(track.spans, start, track.planned):
            if span.digest:
                self._patches += self._cost(span)
                self._used[span.content] = span

    def _cost(self, span: Span) -> int:
        return 0 if span.content in self._encoded or span.content in self._used else span.patches


def spend(plan: Plan, state: SchedulerState, shares: Shares, plan_run: PlanRun) -> dict[Track, Run]:
    """Turns a step's shares into its runs."""
    if not any(map(_spans_of, shares)):  # Plain text costs nothing but its tokens.
        return {track: run for track, share in shares.items() if (run := plan_run(track, share))}
    for purse in _purses(plan, state, shares):
        runs = {}
        for track, share in shares.items():
            if run := purse.buy(track, share, plan_run) if track.planned < track.spans_end else plan_run(track, share):
                runs[track] = run
        if runs:
            purse.close()
            return runs
    return {}


def _purses(plan: Plan, state: SchedulerState, shares: Shares) -> Iterator[Purse]:
    """Those to try, until one pays for a run. Runs are planned by seniority, so that a long prompt can't starve.

    Every other step keeps a piece for whoever's turn it is, so that one image needn't wait for a hundred.
    """
    if plan.model.senses and state.steps % 2:
        purse = Purse(plan, state.encoded)
        if wanting := [track for track, share in shares.items() if purse.first_cost(track, share)]:
            first = min(wanting, key=lambda track: (state.queue.turn(track), track.gap))
            purse.reserve(first, shares[first])
            yield purse
    yield Purse(plan, state.encoded)
