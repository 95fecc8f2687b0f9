"""One end of a session. It has no socket or clock: time is counted in heartbeats, so a pause of ours ends no session.

Letters arrive once and in order, whatever frames are lost. Frames are small and few are under way, so the other end
hears from us however much there is to send.
"""

from collections import deque
from collections.abc import Callable, Sequence

from greenroom.messages.base import UNREADABLE
from greenroom.messages.sessions import Frame, Letter, Packet
from greenroom.messages.wire import decode_letters, encode

BEAT_S = 1.0
FRAME_BYTES = 1 << 17
WINDOW_FRAMES = 1024
_WINDOW_BYTES = 16 * FRAME_BYTES
_LEAST_COST_BYTES = _WINDOW_BYTES // WINDOW_FRAMES
_MOST_POST_BYTES = 1 << 29
_MOST_WAITING_BYTES = 1 << 29
_MOST_OVERFULL_BEATS = 20  # A failover posts all of a replica's requests at once, and they may well be more.


class Line:
    def __init__(self, session: int, transmit: Callable[[Packet], None]) -> None:
        self.session = session
        self.silent_beats = 0
        self.fault: str | None = None  # Why the session must end. Nothing more passes then.
        self._transmit = transmit
        self._waiting: deque[tuple[bytes, bool]] = deque()  # For room in the window.
        self._waiting_bytes = 0
        self._overfull_beats = 0
        self._sent = 0
        self._unacknowledged: deque[Frame] = deque()
        self._unacknowledged_bytes = 0
        self._received = 0
        self._owed_bytes = 0  # Received since the other end was last told.
        self._missing = False
        self._beginning = bytearray()  # Of letters whose last frame is yet to come.

    @property
    def congested(self) -> bool:
        return bool(self._waiting or self.fault)

    @property
    def settled(self) -> bool:
        """The other end has all that was posted."""
        return not self._unacknowledged

    def post(self, letters: Sequence[Letter]) -> None:
        if not self.fault:
            data = encode(letters)
            self._waiting_bytes += len(data)
            for start in range(0, len(data), FRAME_BYTES):
                self._waiting.append((data[start : start + FRAME_BYTES], start + FRAME_BYTES < len(data)))
            self._fill_window()

    def take(self, frame: Frame) -> list[Letter]:
        if self.fault:
            return []
        self.silent_beats = 0
        while self._unacknowledged and self._unacknowledged[0].number <= frame.received:
            self._unacknowledged_bytes -= _cost(self._unacknowledged.popleft().data)
        for again in self._unacknowledged if frame.missing else ():
            self._transmit(again)
        self._fill_window()
        if frame.data and frame.number == self._received + 1:
            return self._open(frame)
        if frame.number > self._received and not self._missing:  # Each heartbeat asks again.
            self._missing = True
            self._report()
        return []

    def beat(self) -> None:
        self.silent_beats += 1
        self._overfull_beats = self._overfull_beats + 1 if self._waiting_bytes > _MOST_WAITING_BYTES else 0
        if self._overfull_beats > _MOST_OVERFULL_BEATS:
            self.fault = f"over {_MOST_WAITING_BYTES} bytes have waited for {_MOST_OVERFULL_BEATS * BEAT_S:g} s"
        self._report()

    def _report(self) -> None:
        self._owed_bytes = 0
        self._transmit(Frame(self.session, self._sent, self._received, missing=self._missing))

    def _fill_window(self) -> None:
        while self._waiting and self._unacknowledged_bytes < _WINDOW_BYTES:
            data, more = self._waiting.popleft()
            self._waiting_bytes -= len(data)
            self._unacknowledged_bytes += _cost(data)
            self._sent += 1
            self._unacknowledged.append(frame := Frame(self.session, self._sent, self._received, data, more))
            self._transmit(frame)

    def _open(self, frame: Frame) -> list[Letter]:
        self._received, self._missing = frame.number, False
        self._owed_bytes += _cost(frame.data)
        if self._owed_bytes >= _WINDOW_BYTES // 4:
            self._report()
        self._beginning += frame.data
        if len(self._beginning) > _MOST_POST_BYTES:
            self.fault = f"a message was over {_MOST_POST_BYTES} bytes"
        if frame.more or self.fault:
            return []
        data, self._beginning = self._beginning, bytearray()
        try:
            return decode_letters(data)
        except UNREADABLE as error:
            self.fault = f"a message couldn't be read, so the two ends have different releases ({error})"
            return []


def patience_beats(hang_timeout_s: float) -> int:
    """For how many a session may be silent. The two ends' beats aren't in step, so fewer than three won't do."""
    return max(3, round(hang_timeout_s / BEAT_S))


def _cost(data: bytes) -> int:
    return max(len(data), _LEAST_COST_BYTES)
