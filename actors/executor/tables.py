"""From the tables that the scheduler sends, which have an entry for each page of tokens, to those of a chunk."""

from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice

from msgspec.structs import replace

from greenroom.actors.executor.lane import Lane
from greenroom.kernels.step import Chunk
from greenroom.messages.media import unsplit
from greenroom.messages.model import NO_PAGE, PAGE_TOKENS, CacheGroup, Pool, pages_for
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Pages

Tables = Sequence[Sequence[int]]


class Tabler:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._groups = plan.model.cache_groups
        self._has_state = self._groups[-1].pool is Pool.SLOTS

    def extend(self, lane: Lane, new_pages: Pages) -> None:
        """Add entries, and strike out those that the scheduler may by now have given to another sequence."""
        for group, table, pages in zip(self._groups, lane.tables, new_pages, strict=False):
            table.extend(pages)
            for index in reversed(range(group.first_kept(lane.computed // PAGE_TOKENS) if group.window else 0)):
                if table[index] == NO_PAGE:
                    break
                table[index] = NO_PAGE

    def for_chunk(self, tables: Tables, start: int, end: int) -> Tables:
        if not self._has_state:
            return tables
        slots = tables[-1]
        target = slots[(end - 1) // PAGE_TOKENS]
        return [*tables[:-1], (slots[(start - 1) // PAGE_TOKENS] if start else target, target)]

    def to_undo(self, lane: Lane, chunk: Chunk) -> Iterator[Chunk]:
        """What to run before a chunk is run again. It may have changed state in place, but never a checkpoint."""
        if self._has_state:
            yield from self._chunks(lane, lane.tables, chunk.start - chunk.start % PAGE_TOKENS, chunk.start)

    def to_rebuild(self, lane: Lane) -> Iterator[Chunk]:
        """What to run to fill a sequence's pages and slots from nothing, in an arena that is `with_scratch`."""
        plan, full_pages = self._plan, lane.computed // PAGE_TOKENS
        scratch = [count(size) for size in plan.pool_sizes]
        whole = []
        for group, table in zip(self._groups, lane.tables, strict=True):
            ring, first = islice(scratch[group.pool], _scratch_for(group, plan)), group.first_kept(full_pages)
            beyond = islice(scratch[group.pool], pages_for(plan.model.whole_tokens))  # A match may end inside a span.
            whole.append([*islice(cycle(list(ring)), first), *table[first:], *beyond])
        _, checkpoint = unsplit(lane.terms.spans, full_pages * PAGE_TOKENS)
        yield from self._chunks(lane, whole, 0, checkpoint)
        yield from self._chunks(lane, whole, checkpoint, lane.computed)

    def _chunks(self, lane: Lane, tables: Tables, start: int, stop: int) -> Iterator[Chunk]:
        while start < stop:
            _, end = unsplit(lane.terms.spans, min(start + self._plan.step_tokens, stop))
            tokens, own = lane.tokens[start:end], self.for_chunk(tables, start, end)
            yield Chunk(
                tokens, start, own, None, regime=lane.terms.regime, adapter=lane.adapter, spans=lane.terms.spans
            )
            start = end


def with_scratch(plan: Plan) -> Plan:
    """The sizes of an arena with room past the plan's, to stand in for what its sequences have given back."""
    groups, beyond = plan.model.cache_groups, pages_for(plan.model.whole_tokens)
    pages, slots = (sum(_scratch_for(group, plan) + beyond for group in groups if group.pool is pool) for pool in Pool)
    return replace(plan, kv_pages=plan.kv_pages + pages, state_slots=plan.state_slots + slots)


def _scratch_for(group: CacheGroup, plan: Plan) -> int:
    if group.window and group.kind != "cross":
        return min(pages_for(group.window + plan.most_step_tokens) + 1, pages_for(plan.context_tokens))
    return int(group.pool is Pool.SLOTS or group.start > 0)
