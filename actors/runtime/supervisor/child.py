"""The supervisor's handle on one process: telling it things, and seeing that it has hung."""

import os
import signal
from collections.abc import Sequence

import anyio
import structlog

from greenroom.actors.runtime.board import Board, create_board_fd
from greenroom.actors.runtime.fates import fate_of
from greenroom.actors.runtime.link import Link
from greenroom.messages.base import Message
from greenroom.messages.cast import Member
from greenroom.messages.control import Engage, Fork, Ping
from greenroom.messages.layout import Rank

log = structlog.get_logger()

LOOK_INTERVAL_S = 0.25


class Child:
    def __init__(self, name: str, pid: int, link: Link, board: Board | None, cast: int | None) -> None:
        self.name = name
        self.cast = cast  # The number of the one that it belongs to. A gateway belongs to none.
        self.pid = pid
        self.link = link
        self.board = board
        self.ledger_boards: list[Board] = []  # A gateway's progress is also that of its ledgers.
        self.rank: Rank | None = None  # Of an executor that isn't alone.
        self.peers: Sequence[Child] = ()  # Those that it may be waiting for.
        self.started = False
        self.address = ""
        self.member: Member | None = None  # Set once it is cued.
        self.on_trial = False  # It has been swapped in, and has yet to carry a request.
        self.exit_code: int | None = None  # Negative for a signal.
        self.gone = anyio.Event()
        self.hung = False
        self._seen_progress = -1
        self._still_looks = 0
        self._stopped_looks = 0
        self._pinged = False

    @property
    def alive(self) -> bool:
        return not self.gone.is_set()

    @property
    def rank_in_cast(self) -> int | None:
        """None unless its cast has several executors."""
        return self.rank.number if self.rank and self.rank.layout.cast_ranks > 1 else None

    @property
    def own_fault(self) -> bool:
        return self.exit_code not in (-signal.SIGKILL, -signal.SIGTERM)

    @property
    def killed_from_outside(self) -> bool:
        return not (self.own_fault or self.hung)

    @property
    def fate(self) -> str:
        return "a hang" if self.hung else fate_of(self.exit_code or 0)

    @property
    def progress(self) -> int:
        return sum(board.progress for board in (self.board, *self.ledger_boards) if board)

    def kill(self) -> None:
        if self.alive:  # Until it is reaped, its pid can't be anyone else's.
            os.kill(self.pid, signal.SIGKILL)

    def abandon(self) -> None:
        """For one that will never be started."""
        self.kill()
        self.link.close()

    def tell(self, message: Message, fds: Sequence[int] = (), link: Link | None = None) -> None:
        """A child that can't be told would go on with a stale roster, so it is replaced."""
        try:
            (link or self.link).send(message, fds)
        except BlockingIOError:
            self.kill()

    def hand_over(self, message: Fork | Engage, more_fds: Sequence[int] = ()) -> tuple[Link, Board]:
        """Tells it the message, with its ends of a new link and a new board. Returns ours."""
        link, theirs = Link.pair()
        with theirs, os.fdopen(create_board_fd(), "rb") as board:
            self.tell(message, [theirs.fileno(), board.fileno(), *more_fds])
            return link, Board(board.fileno())

    def look(self, hang_timeout_s: float) -> None:
        """Kill it if it has hung. Time is counted in looks, so a machine that was suspended has no hangs."""
        stopped = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        self._stopped_looks = self._stopped_looks + 1 if stopped and stopped.si_code == os.CLD_STOPPED else 0
        if self.board and self.started:
            self._note_progress()
        patience_looks = round(hang_timeout_s / LOOK_INTERVAL_S)
        self.hung = self.hung or self._still_looks >= patience_looks
        if self.hung or self._stopped_looks >= 2:
            about = {"rank": self.rank.number} if self.rank else {}
            log.warning("hung" if self.hung else "stopped", child=self.name, pid=self.pid, **about)
            self.kill()
        elif self._still_looks == patience_looks // 2:  # Perhaps it is only idle.
            self._pinged = True
            self.tell(Ping())

    def _note_progress(self) -> None:
        """Its work speaks for the peers that may be waiting for it. Its answer to a ping speaks only for itself."""
        if self._seen_progress == (progress := self.progress):
            self._still_looks += 1
            return
        for child in (self, *(() if self._pinged else self.peers)):
            child._still_looks = 0
        self._seen_progress, self._pinged = progress, False
