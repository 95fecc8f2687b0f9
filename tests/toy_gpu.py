"""A toy model on a device that, like a GPU, runs steps late and is sent only what has changed."""

from collections import deque
from copy import copy

from greenroom.kernels.step import NO_SEAT, PICKED
from greenroom.messages.model import PAGE_TOKENS, pages_for


class ToyGpu:
    def __init__(self, plan, model, events):
        self._events = events
        self._model = model
        self._groups = plan.model.cache_groups
        self._tables = [[[] for _ in self._groups] for _ in range(plan.seats)]
        self._last_picks = [0] * plan.seats
        self._queue = deque()

    @property
    def adapters(self):
        return self._model.adapters

    def launch(self, chunks):
        self._model.check(chunks)
        picks = []
        self._queue.append(([self._upload(chunk) for chunk in chunks], picks))

        def wait():
            while not picks:
                uploaded, results = self._queue.popleft()
                results += self._run(uploaded)
            return picks

        return wait

    def _upload(self, chunk):
        if chunk.seat == NO_SEAT:
            return chunk._replace(pages=[list(table) for table in chunk.pages], counts=copy(chunk.counts))
        first = chunk.start // PAGE_TOKENS if chunk.continues else 0
        stop = pages_for(chunk.start + len(chunk.tokens))
        pages = []
        for group, kept, table in zip(self._groups, self._tables[chunk.seat], chunk.pages, strict=True):
            pages.append(list(table) if group.kind == "recurrent" else [*kept[:first], *table[first:stop]])
        self._tables[chunk.seat] = pages
        return chunk._replace(pages=pages, counts=copy(chunk.counts))

    def _run(self, chunks):
        self._events["tokens fed on the device"] += sum(chunk.tokens == [PICKED] for chunk in chunks)
        chunks = [c._replace(tokens=[self._last_picks[c.seat]]) if c.tokens == [PICKED] else c for c in chunks]
        picks = self._model.launch(chunks)()
        for chunk, pick in zip(chunks, picks, strict=True):
            if chunk.sampling and chunk.seat != NO_SEAT:
                self._last_picks[chunk.seat] = max(0, pick.token)
        return picks
