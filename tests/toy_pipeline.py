"""A toy model in stages, each with its own slice of every page, that run behind one another at any pace."""

from collections import deque
from copy import copy
from dataclasses import dataclass, field

from greenroom.models.runner import Pick
from tests.toys import PIECES, Segfault

GARBLED = Pick(len(PIECES) - 1, None)


@dataclass
class Pass:
    chunks: list
    adapters: dict
    picks: list = field(default_factory=list)  # Each stage's so far.
    watchers: list = field(default_factory=list)


class ToyPipeline:
    """Every stage computes the whole toy model on its own slice, and a pick is right only if they all agree.

    A request that crashes does so on one stage. The others go on until they are stopped.
    """

    def __init__(self, slices, rng, later, on_crash, events):
        self._slices, self._rng, self._later, self._on_crash, self._events = slices, rng, later, on_crash, events
        self._queues = [deque() for _ in slices]
        self._frail_stage = rng.randrange(len(slices))
        self._dead = set()
        self._latest = None
        self.adapters = slices[0].adapters

    def launch(self, chunks):
        self._slices[0].check(chunks)
        sent = [c._replace(pages=[list(table) for table in c.pages], counts=copy(c.counts)) for c in chunks]
        self._events["steps launched behind another"] += any(self._queues)
        self._latest = own = Pass(sent, copy(self.adapters))
        self._pass_on(own, 0)

        def wait():
            while (stage := len(own.picks)) < len(self._slices):
                if stage in self._dead:
                    raise Segfault
                self._run(stage)
            return [picks[0] if len(set(picks)) == 1 else GARBLED for picks in zip(*own.picks, strict=True)]

        return wait

    def when_landed(self, deed):
        """Once all that has been launched has left the last stage."""
        if any(self._queues):
            self._latest.watchers.append(deed)
        else:
            deed()

    def stop(self):
        self._dead.update(range(len(self._slices)))

    def _pass_on(self, own, stage):
        if stage < len(self._slices):
            self._queues[stage].append(own)
            self._later(lambda: self._dawdle(stage))
        else:
            for deed in own.watchers:
                deed()

    def _dawdle(self, stage):
        if self._queues[stage] and stage not in self._dead:
            if self._rng.random() < 0.5:
                self._later(lambda: self._dawdle(stage))
            else:
                self._run(stage)

    def _run(self, stage):
        own, model = self._queues[stage][0], self._slices[stage]
        model.adapters, model.can_crash = own.adapters, stage == self._frail_stage
        try:
            own.picks.append(model.launch(own.chunks)())
        except Segfault:
            self._dead.add(stage)
            self._on_crash(model)
        else:
            self._pass_on(self._queues[stage].popleft(), stage + 1)
        finally:
            model.adapters = self.adapters
