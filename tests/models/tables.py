"""Tables for any model's cache groups, made by hand in place of the scheduler's."""

from collections.abc import Iterable
from copy import copy

from greenroom.messages.model import NO_PAGE, CacheGroup, pages_for


class Tables:
    """One sequence's. Sequences that run together should draw on the same two iterators.

    tables = Tables(info.cache_groups, pages, slots)
    runner.run([Chunk(tokens[start:end], start, tables.for_chunk(start, end), sampling)])
    """

    def __init__(self, groups: Iterable[CacheGroup], pages: Iterable[int], slots: Iterable[int] = (0,)) -> None:
        self._groups, self._pages, self._slots = tuple(groups), iter(pages), iter(slots)
        self._tables = [[] for _ in self._groups]
        self._slot = None

    def for_chunk(self, start: int, end: int, *, fresh_slot: bool = False) -> list[list[int]]:
        """Pages behind a window are left out. With `fresh_slot`, the state at `start` stays behind, untouched."""
        return [
            self._slots_for(fresh_slot) if group.kind == "recurrent" else self._pages_for(group, table, start, end)
            for group, table in zip(self._groups, self._tables, strict=True)
        ]

    def fork(self) -> "Tables":
        """Tables that share all so far, which must end at a page boundary. Both must go on with `fresh_slot`."""
        fork = copy(self)
        fork._tables = [list(table) for table in self._tables]
        return fork

    def _pages_for(self, group: CacheGroup, table: list[int], start: int, end: int) -> list[int]:
        paged = group.paged(pages_for(end))
        table += [next(self._pages) if index in paged else NO_PAGE for index in range(len(table), pages_for(end))]
        return [NO_PAGE] * group.first_page(start) + table[group.first_page(start) :]

    def _slots_for(self, fresh: bool) -> list[int]:
        source = self._slot
        if source is None or fresh:
            self._slot = next(self._slots)
        return [self._slot if source is None else source, self._slot]
