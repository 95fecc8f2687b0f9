"""Data-parallel attention: every replica takes part in every pass, since each has some of the experts.

A pass begins with a bid from each replica to all the others, so the first bid summons the rest. A replica with no step
is answered for by its stand-in: a thread that needs nothing of the core, or of the scheduler.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import partial

import structlog
from msgspec.structs import replace

from greenroom.actors.executor.adapters import Rack
from greenroom.actors.executor.passes import Model
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.logs import describe
from greenroom.kernels.device import DeviceError, Picks
from greenroom.kernels.peers import PeerLost, Peers
from greenroom.kernels.step import Chunk

log = structlog.get_logger()

_CHANNEL = 7
# A replica that has just had a step probably has another on its way. If its stand-in answered at once, two busy
# replicas would take turns for good. So it lingers for as long as the last pass took, within these bounds.
_LINGER_S = 0.005, 0.05
_LONG_WAIT_S = 0.25


class Bid(IntEnum):
    NOTHING = 0
    STEP = 1
    SOLO = 2  # A suspect's step. Its tokens go to the others' experts, so a crash anywhere may be its doing.


class Turns:
    """Whose tokens go into a pass. Every replica sees the same bids, and so comes to the same answer."""

    def __init__(self) -> None:
        self.is_solo = False
        self._last_soloist = -1

    def entrants(self, bids: Sequence[Bid]) -> list[int]:
        """Solo steps go round, and have every other pass while there are other steps."""
        steps, solos = ([replica for replica, bid in enumerate(bids) if bid is kind] for kind in (Bid.STEP, Bid.SOLO))
        self.is_solo = bool(solos) and not (self.is_solo and steps)
        if not self.is_solo:
            return steps
        self._last_soloist = next((replica for replica in solos if replica > self._last_soloist), solos[0])
        return [self._last_soloist]


class Landing:
    """A pass's wait, which any threads may call any number of times."""

    def __init__(self, wait: Callable[[], Picks], *, has_tokens: bool) -> None:
        self.may_crash = has_tokens
        self._wait = wait
        self._picks: Picks | None = None
        self._lock = threading.Lock()

    def __call__(self) -> Picks:
        with self._lock:
            if self._picks is None:
                self._picks, self.may_crash = self._wait(), False
            return self._picks


class Lockstep:
    """A `Model`, around that of one cast. Once a pass has begun, `model` may fail only with a `DeviceError`.

    `between_turns` calls back when the core is free. The stand-in stops if that takes `patience_s`, since its passes
    would otherwise hide the core's hang for as long as any replica had work.
    """

    def __init__(
        self,
        model: Model,
        peers: Peers,
        board: Board,
        between_turns: Callable[[Callable[[], None]], None],
        patience_s: float,
    ) -> None:
        self._model = model
        self._peers = peers
        self._board = board
        self._between_turns = between_turns
        self._patience_s = patience_s
        self._rank = rank = peers.rank
        others = [replica for replica in range(rank.layout.replicas) if replica != rank.replica]
        self._bids: dict[int, deque[Bid]] = {replica: deque() for replica in others}  # Two of each at most.
        self._turns = Turns()
        self._landings: deque[Landing] = deque()
        self._changed = threading.Condition()
        self._bid = Bid.NOTHING  # The core's. It is another only during its turn.
        self._stands_in = False
        self._linger_s = self._lingers_until_s = 0.0
        self._knocked_s: float | None = None
        for work in (self._stand_in, *(partial(self._listen, replica) for replica in others)):
            threading.Thread(target=_run_or_exit, args=(work,), name="lockstep", daemon=True).start()

    @property
    def adapters(self) -> Rack:
        return self._model.adapters

    @contextmanager
    def turn(self, solo: bool) -> Iterator[None]:
        """The core launches only within this. The stand-in begins no pass meanwhile, so a head can read the core's."""
        with self._changed:
            self._bid, self._linger_s = Bid.SOLO if solo else Bid.STEP, 0.0
        try:
            yield
        finally:
            with self._changed:
                self._bid, self._knocked_s = Bid.NOTHING, None
                self._lingers_until_s = time.monotonic() + self._linger_s
                self._changed.notify_all()

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        """While the step waits for other replicas, its requests are off the board: no crash can be their doing."""
        assert self._bid is not Bid.NOTHING
        suspects = self._board.suspects
        self._wait_as_core(lambda: not self._stands_in)
        while self._rank.replica not in self._agree(self._bid, self._wait_as_core):
            self._leave_the_board()
            self._take_part([])
        self._board.work_on(suspects)
        started_s, (least_s, most_s) = time.monotonic(), _LINGER_S
        landing = self._take_part(chunks)
        self._linger_s = min(max(time.monotonic() - started_s, least_s), most_s)
        return landing

    def _agree(self, own: Bid, wait: Callable[[Callable[[], bool]], object]) -> list[int]:
        for replica in self._bids:
            self._peers.send(replace(self._rank, replica=replica), bytes([own]), _CHANNEL)
        wait(lambda: all(self._bids.values()))
        bids = [theirs.popleft() for theirs in self._bids.values()]
        bids.insert(self._rank.replica, own)
        return self._turns.entrants(bids)

    def _take_part(self, chunks: Sequence[Chunk]) -> Landing:
        self._land(keep=0 if self._turns.is_solo else self._rank.layout.pipeline)
        try:
            landing = Landing(self._model.launch(chunks), has_tokens=bool(chunks))
        except Exception as error:
            if chunks and not isinstance(error, DeviceError):  # They were refused, and the others have begun.
                self._take_part([])
            raise
        self._landings.append(landing)
        if self._turns.is_solo:
            self._land()
        return landing

    def _land(self, keep: int = 0) -> None:
        while len(self._landings) > keep:
            self._landings.popleft()()

    def _leave_the_board(self) -> None:
        for landing in tuple(self._landings):
            landing()
        self._board.work_on(())

    def _wait(self, is_over: Callable[[], bool], timeout_s: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(is_over, timeout_s)

    def _wait_as_core(self, is_over: Callable[[], bool]) -> None:
        """To land its own passes at every wait would leave the stages idle."""
        if not any(landing.may_crash for landing in tuple(self._landings)):
            self._board.work_on(())
        elif not self._wait(is_over, _LONG_WAIT_S):
            self._leave_the_board()
        self._wait(is_over)

    def _listen(self, replica: int) -> None:
        while True:
            (bid,) = self._peers.receive(replace(self._rank, replica=replica), _CHANNEL)
            with self._changed:
                self._bids[replica].append(Bid(bid))
                self._changed.notify_all()

    def _stand_in(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._must_stand_in)
                if (left_s := self._lingers_until_s - time.monotonic()) > 0:
                    self._changed.wait(left_s)
                    continue
                self._stands_in = True
                if self._knocked_s is None:
                    self._knocked_s = time.monotonic()
                    self._between_turns(self._hear_from_core)
            self._agree(Bid.NOTHING, self._wait)
            self._take_part([])
            with self._changed:
                self._stands_in = False
                self._changed.notify_all()

    def _must_stand_in(self) -> bool:
        core_is_stuck = self._knocked_s is not None and time.monotonic() - self._knocked_s > self._patience_s
        return any(self._bids.values()) and self._bid is Bid.NOTHING and not core_is_stuck

    def _hear_from_core(self) -> None:
        with self._changed:
            self._knocked_s = None
            self._changed.notify_all()


def _run_or_exit(work: Callable[[], None]) -> None:
    try:
        with suppress(PeerLost):  # The supervisor restarts the whole group.
            work()
    except Exception as error:
        log.error("a pass with no tokens failed", error=describe(error))
        os._exit(1)
