"""From a run that the scheduler has planned to the chunk that the model computes."""

from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.steering import Steering
from greenroom.actors.executor.tables import Tabler
from greenroom.kernels.step import Chunk


def take_chunk(lane: Lane, count: int, tabler: Tabler, steering: Steering) -> Chunk:
    """The lane's next tokens, which then count as computed. It is one short if its pick's mask isn't ready."""
    start, end = lane.computed, lane.computed + count
    pauses = end == len(lane.tokens) and lane.ticket != 0
    lane.computed = end = end - pauses  # The rest still runs, since others may be waiting for its pages.
    sampling = lane.terms.sampling if end == len(lane.tokens) else None
    chunk = Chunk(
        lane.tokens[start:end],
        start,
        tabler.for_chunk(lane.tables, start, end),
        sampling,
        seat=lane.seat,
        continues=lane.seated,
        regime=lane.terms.regime,
        adapter=lane.adapter,
        spans=lane.terms.spans,
    )
    if (top := lane.terms.prompt_logprobs) is not None and start < lane.terms.prompt_tokens:
        chunk = chunk._replace(targets=lane.tokens[start + 1 : end + 1], target_top=top)
    if sampling is None or steering.idle:
        return chunk
    allowed = steering.allowed_after(lane.tokens)
    banned, counts = steering.banned(lane.tokens, allowed), steering.counts(lane.tokens)
    return chunk._replace(allowed=allowed, banned=banned, counts=counts, rivals=steering.rivals)
