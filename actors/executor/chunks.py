"""From the runs that the scheduler has planned to the chunks that the model computes."""

from collections.abc import Iterable, Mapping

from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.report import Report
from greenroom.actors.executor.steering import Steering
from greenroom.actors.executor.tables import Tabler
from greenroom.kernels.step import Chunk
from greenroom.messages.steps import Run
from greenroom.models.grammar import GrammarError


class Chunker:
    def __init__(self, lanes: Mapping[str, Lane], steerings: Mapping[str, Steering], tabler: Tabler) -> None:
        self._lanes = lanes
        self._steerings = steerings
        self._tabler = tabler

    def needs_its_last_token(self, run: Run) -> bool:
        """Whether its chunk can't be made until the step that picks that token has landed."""
        lane = self._lanes.get(run.id)
        if lane is None or not lane.awaited:
            return False
        return self._steerings[run.id].reads_tokens or lane.drafted > 0 or not lane.seated

    def take(self, runs: Iterable[Run], report: Report) -> dict[str, Chunk]:
        """Their tokens then count as computed. A run that was planned before an end or a pause has no chunk."""
        chunks = {}
        for run in runs:
            if (lane := self._lanes.get(run.id)) is None:
                continue
            if run.new_pages:
                self._tabler.extend(lane, run.new_pages)
            if run.start > lane.computed:
                continue
            try:
                chunk = self._next_chunk(lane, run.count, self._steerings[run.id])
            except GrammarError as error:
                report.refuse(run.id, str(error))
                continue
            if chunk.tokens:
                chunks[run.id] = chunk
            if len(chunk.tokens) < run.count:
                report.pause(run.id)
        return chunks

    def _next_chunk(self, lane: Lane, count: int, steering: Steering) -> Chunk:
        """It is one token short if its pick's mask isn't ready. The rest runs, as others may wait for its pages."""
        terms, start, known = lane.terms, lane.computed, len(lane.tokens)
        end = start + count
        if lane.ticket and end == known:
            end -= 1
        lane.computed = end
        chunk = Chunk(
            lane.tokens[start:end],
            start,
            self._tabler.for_chunk(lane.tables, start, end),
            terms.sampling if end == known else None,
            seat=lane.seat,
            continues=lane.seated,
            regime=terms.regime,
            adapter=lane.adapter,
            spans=terms.spans,
        )
        if terms.prompt_logprobs is not None and start < terms.prompt_tokens:
            chunk = chunk._replace(targets=lane.tokens[start + 1 : end + 1], target_top=terms.prompt_logprobs)
        if steering.idle or chunk.sampling is None:
            return chunk
        allowed = steering.allowed_after(lane.tokens)
        banned, counts = steering.banned(lane.tokens, allowed), steering.counts(lane.tokens)
        return chunk._replace(allowed=allowed, banned=banned, counts=counts, rivals=steering.rivals)
