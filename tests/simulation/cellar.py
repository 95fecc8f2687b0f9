"""Host memory, a disk, and the KV manager's threads that work on them, a page at a time and at any pace."""

from collections import deque
from itertools import chain

from greenroom.messages.model import Pool
from greenroom.messages.tiers import Copied, Copy, Filed, Overdue, Read, Seek, Write


class Cellar:
    """It outlives every actor. It is also the executor's mover."""

    def __init__(self, world):
        self.frames, self.disk = {}, {}
        self.fault_odds = 0.0
        self.hung = False  # The disk is.
        self._world = world
        self._threads = {}  # Each one's unfinished work, by its process and its name.

    def copy(self, order):
        *_, answer = self._copy(order)
        return answer

    def deliver(self, process, order):
        name, work = {
            Copy: ("copy", self._copy),
            Seek: ("read", self._seek),
            Read: ("read", self._read),
            Write: ("write", self._write),
        }[type(order)]
        thread = self._threads.setdefault((process, name), deque())
        thread.append((order, work(order)))
        if len(thread) == 1:
            self._world.later(lambda: self._work(process, name))
        elif self.hung and name == "read":
            self._world.later(lambda: self._give_up(process, order))

    def recover(self):
        self.hung = False
        for (process, name), thread in self._threads.items():
            if thread and name != "copy":
                self._world.later(lambda process=process, name=name: self._work(process, name))

    def _work(self, process, name):
        thread = self._threads[process, name]
        if not (thread and process.running):
            return
        _, work = thread[0]
        if self.hung and name != "copy":
            for waiting, _ in list(thread) if name == "read" else ():
                self._give_up(process, waiting)
            return
        if answer := next(work):
            thread.popleft()
        if thread:
            self._world.later(lambda: self._work(process, name))
        if answer:
            self._world.turn(process, answer)

    def _give_up(self, process, order):
        if process.running and any(order is waiting for waiting, _ in self._threads[process, "read"]):
            self._world.events["waits for a disk given up"] += 1
            self._world.turn(process, Overdue(order.ticket))

    def _fails(self):
        failed = self._world.rng.random() < self.fault_odds
        self._world.events["faults of a tier"] += failed
        return failed

    def _copy(self, order):
        slices = [model.slots if order.pool is Pool.SLOTS else model.pages for model in self._world.slices]
        for page, frame in zip(order.pages, order.frames, strict=True):
            if self._fails():
                yield Copied(order.ticket, failed=True)
                return
            if order.to_device:
                for index, pages in enumerate(slices):
                    pages[page][:] = self.frames[order.pool, frame][index :: len(slices)]
                self._world.events["pages restored"] += 1
            else:
                self.frames[order.pool, frame] = [*chain(*zip(*(pages[page] for pages in slices), strict=True))]
            yield None
        yield Copied(order.ticket)

    def _seek(self, order):
        yield Filed(order.ticket, tuple(key for key in order.keys if key in self.disk))

    def _read(self, order):
        found = []
        for key, frame in zip(order.keys, order.frames, strict=True):
            if self._fails() or key not in self.disk:
                self.disk.pop(key, None)
                self.frames[order.pool, frame] = [0] * len(self.frames.get((order.pool, frame), ()))
                break
            self.frames[order.pool, frame] = self.disk[key]
            self._world.events["pages read from the disk"] += 1
            found.append(key)
            yield None
        yield Filed(order.ticket, tuple(found))

    def _write(self, order):
        for key in order.spoiled:
            self.disk.pop(key, None)
        for label, frame in zip(order.labels, order.frames, strict=True):
            if not self._fails():
                self.disk.setdefault(label.key, self.frames[order.pool, frame])
            yield None
        yield Filed(order.ticket, tuple(label.key for label in order.used if label.key in self.disk))
