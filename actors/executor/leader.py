"""Rank 0's runner, made to look like the whole model: what it does, it has the other ranks of its cast do too."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from greenroom.actors.executor.orders import (
    Await,
    Channel,
    Encode,
    Launch,
    Order,
    PlaceAdapter,
    ReadAdapter,
    decode_answer,
    decode_picks,
    encode,
)
from greenroom.actors.runtime.logs import describe
from greenroom.actors.runtime.mover import Copier
from greenroom.kernels.device import DeviceError, Picks
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk
from greenroom.messages.layout import Rank
from greenroom.messages.tiers import Copied, Copy
from greenroom.models.errors import ModelError
from greenroom.models.runner import PackedAdapter, Runner

Result = TypeVar("Result")


@dataclass(eq=False)
class Packed:
    """An adapter of which every rank holds its share, for as long as this lives."""

    ticket: int
    own: PackedAdapter


@dataclass
class _Report:
    """A pass's picks, which are still to come from these ranks. All have the same."""

    senders: Sequence[Rank]
    picks: Picks | None = None


class Leader:
    """All that can fail for one request's sake is tried before a pass is sent, so the ranks never fall out of step."""

    def __init__(self, runner: Runner, mover: Copier, peers: Peers, *, overlaps: bool) -> None:
        self.adapters = self
        self._runner = runner
        self._mover = mover
        self._peers = peers
        self._overlaps = overlaps
        layout = peers.rank.layout
        _, *self._followers = ranks = layout.ranks_of(peers.rank.replica)
        self._first_stage = ranks[1 : layout.tensor]
        self._last_stage = ranks[-layout.tensor :]
        self._passes = itertools.count(1)
        self._reports: deque[_Report] = deque()
        self._tickets = itertools.count()
        self._packed: WeakValueDictionary[int, Packed] = WeakValueDictionary()
        self._ordering, self._picking, self._reading = threading.RLock(), threading.Lock(), threading.Lock()

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        with self._ordering:
            self._runner.check(chunks)
            if media := [chunk for chunk in chunks if any(span.digest for span in chunk.own_spans)]:
                self._do_with(self._first_stage, Encode(media), partial(self._runner.encode, media))
            self._tell(self._followers, order := Launch(chunks))
            try:
                wait = self._runner.launch(chunks)
            except DeviceError:
                raise
            except Exception as error:
                raise DeviceError(f"a pass that the other ranks had begun failed with {describe(error)}") from error
            if self._overlaps:  # A GPU's slices end every pass with a gather, whatever its rows.
                return partial(self._wait_together, next(self._passes), wait)
            if senders := [rank for rank in order.reporters(self._last_stage) if rank.number]:
                self._reports.append(report := _Report(senders))
                return partial(self._wait_for_report, report, wait)
            return wait

    def read(self, folder: Path) -> Packed:
        with self._reading:
            order = ReadAdapter(next(self._tickets), str(folder), tuple(self._packed))
            own = self._do_with(self._followers, order, partial(self._runner.adapters.read, folder), Channel.ADAPTERS)
            self._packed[order.ticket] = packed = Packed(order.ticket, own)
            return packed

    def place(self, slot: int, packed: Packed) -> None:
        with self._ordering:
            place = partial(self._runner.adapters.place, slot, packed.own)
            self._do_with(self._followers, PlaceAdapter(slot, packed.ticket), place)

    def copy(self, order: Copy) -> Copied:
        with self._ordering:
            try:
                return self._do_with(self._followers, order, partial(self._mover.copy, order))
            except ModelError:
                return Copied(order.ticket, failed=True)

    def _wait_together(self, passes: int, wait: Callable[[], Picks]) -> Picks:
        self._tell(self._followers, Await(passes))
        return wait()

    def _wait_for_report(self, report: _Report, wait: Callable[[], Picks]) -> Picks:
        wait()
        while report.picks is None:
            with self._picking:
                if report.picks is None:
                    first, *_ = [self._peers.receive(rank, Channel.STEPS) for rank in self._reports[0].senders]
                    self._reports.popleft().picks = decode_picks(first)
        return report.picks

    def _do_with(
        self, others: Sequence[Rank], order: Order, own: Callable[[], Result], beside: Channel | None = None
    ) -> Result:
        """Raises what this rank did, or a `ModelError` for another. The order goes among the steps, or `beside`."""
        self._tell(others, order, beside or Channel.STEPS)
        try:
            result = own()
        finally:
            answers = [decode_answer(self._peers.receive(rank, beside or Channel.ANSWERS)) for rank in others]
        if reason := next(filter(None, answers), None):
            raise ModelError(reason)
        return result

    def _tell(self, others: Sequence[Rank], order: Order, channel: Channel = Channel.STEPS) -> None:
        data = encode(order)
        for rank in others:
            self._peers.send(rank, data, channel)
