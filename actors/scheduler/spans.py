"""What a prompt's spans ask of a step: the tower's budget, and an overdraft for a span that can't be split."""

from collections.abc import Iterable

from greenroom.actors.scheduler.track import Track
from greenroom.messages.config import Plan
from greenroom.messages.media import Span, make_room


class Purse:
    """What one step may still spend. The first to ask always gets enough to go on, so no prompt starves."""

    def __init__(self, plan: Plan, encoded: dict[str, int]) -> None:
        """`encoded` is what the executor will have in its cache. If that is wrong, only a step's length is."""
        self._plan = plan
        self._encoded = encoded
        self._used: dict[str, Span] = {}
        self._patches = 0
        self._overdraft_tokens = plan.most_step_tokens - plan.step_tokens

    def fit(self, track: Track, count: int) -> int:
        """Lengthens or shortens a share, to a run that the step can afford."""
        start, patches = track.planned, self._patches
        end = start + count
        for span in track.spans_within(start, end):
            cost = span.patches if self._is_new(span) else 0
            excess_tokens = span.end - end if span.whole else 0
            if (
                cost and patches and patches + cost > self._plan.step_patches
            ) or excess_tokens > self._overdraft_tokens:
                return max(0, span.start - start)
            patches, count = patches + cost, count + max(0, excess_tokens)
        return count

    def pay(self, track: Track, start: int, share: int) -> None:
        """For a run that has been planned."""
        self._overdraft_tokens -= max(0, track.planned - start - share)
        for span in _of_media(track.spans_within(start, track.planned)):
            self._patches += span.patches if self._is_new(span) else 0
            self._used[span.content] = span

    def close(self) -> None:
        make_room(self._encoded, self._used.values(), self._plan.encoded_tokens)

    def _is_new(self, span: Span) -> bool:
        return span.content not in self._encoded and span.content not in self._used


def _of_media(spans: Iterable[Span]) -> list[Span]:
    return [span for span in spans if span.digest]
