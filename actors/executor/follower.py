"""A rank other than the first. It remembers no request, and does as its `Leader` says."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog

from greenroom.actors.executor.orders import (
    Await,
    Channel,
    Encode,
    Launch,
    Order,
    PlaceAdapter,
    ReadAdapter,
    decode_order,
    encode,
)
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import describe
from greenroom.actors.runtime.mover import Copier
from greenroom.kernels.device import DeviceError, Picks
from greenroom.kernels.peers import PeerLost, Peers
from greenroom.messages.control import Ready
from greenroom.messages.tiers import Copy
from greenroom.models.errors import ModelError
from greenroom.models.runner import PackedAdapter, Runner

log = structlog.get_logger()


class Follower:
    def __init__(self, runner: Runner, mover: Copier, peers: Peers, board: Board, *, overlaps: bool) -> None:
        self._runner = runner
        self._mover = mover
        self._peers = peers
        self._board = board
        self._overlaps = overlaps
        layout = peers.rank.layout
        ranks = layout.ranks_of(peers.rank.replica)
        self._leader, self._last_stage = ranks[0], ranks[-layout.tensor :]
        self._waits: deque[Callable[[], Picks]] = deque()
        self._awaited = 0
        self._packed: dict[int, PackedAdapter] = {}
        self._idle = True

    def run(self, link: Link) -> None:
        """Ends only with an exception, as any but those that it answers with leaves the ranks out of step."""
        threading.Thread(target=self._answer_pings, args=(link,), daemon=True).start()
        threading.Thread(target=self._read_adapters, daemon=True).start()
        link.send(Ready())
        while True:
            data = self._peers.receive(self._leader, Channel.STEPS)
            self._idle = False
            self.obey(decode_order(data))
            self._board.advance()
            self._idle = True

    def obey(self, order: Order) -> None:
        match order:
            case Launch() if self._overlaps:
                self._waits.append(self._runner.launch(order.chunks))
            case Launch():
                picks = self._runner.run(order.chunks)
                if self._peers.rank in order.reporters(self._last_stage):
                    self._peers.send(self._leader, encode(picks), Channel.STEPS)
            case Await():
                while self._awaited < order.passes:
                    self._awaited += 1
                    self._waits.popleft()()
            case Encode():
                self._answer(partial(self._runner.encode, order.chunks))
            case ReadAdapter():
                self._answer(partial(self._read, order), Channel.ADAPTERS)
            case PlaceAdapter():
                self._answer(partial(self._runner.adapters.place, order.slot, self._packed.pop(order.ticket)))
            case Copy():
                self._answer(partial(self._copy, order))

    def _answer(self, work: Callable[[], object], channel: Channel = Channel.ANSWERS) -> None:
        reason = None
        try:
            work()
        except Exception as error:
            if isinstance(error, DeviceError) and channel is Channel.ANSWERS:
                raise
            log.error("could not do as rank 0 did", error=describe(error))
            reason = f"{error if isinstance(error, ModelError) else type(error).__name__} in {self._peers.rank}"
        self._peers.send(self._leader, encode(reason), channel)

    def _read(self, order: ReadAdapter) -> None:
        for ticket in set(self._packed).difference(order.kept):
            del self._packed[ticket]
        self._packed[order.ticket] = self._runner.adapters.read(Path(order.folder))

    def _copy(self, order: Copy) -> None:
        if self._mover.copy(order).failed:
            raise ModelError("pages could not be copied")

    def _read_adapters(self) -> None:
        with suppress(PeerLost):
            while True:
                self.obey(decode_order(self._peers.receive(self._leader, Channel.ADAPTERS)))

    def _answer_pings(self, link: Link) -> None:
        """Only while it waits for an order, or this thread would hide a hang of the one that computes."""
        while link.wait()[0]:
            if self._idle:
                self._board.advance()
        os._exit(0)
