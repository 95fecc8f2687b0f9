"""One window's answer: its segments, and where the next window starts."""

from collections.abc import Iterator
from typing import NamedTuple

from greenroom.messages.requests import Delta, Job
from greenroom.messages.speech import FRAMES_PER_TIMESTAMP


class Segment(NamedTuple):
    window_frame: int
    start_s: float
    end_s: float
    deltas: list[Delta]  # Its timestamps too.
    text: str
    no_speech_prob: float


Heard = Delta | Segment  # Each token of text, once it is sure to be kept, and after those their segment.


class Window:
    """Two timestamps in a row end a segment. What follows the last such pair was cut off by the window's end, unless a
    timestamp closes it. It is dropped, and the next window starts at the pair, if this one `may_rewind`.
    """

    def __init__(self, job: Job, frame: int, no_speech_prob: float, *, may_rewind: bool) -> None:
        assert job.recording
        self._recording = job.recording
        self._is_timed = job.rules.timestamps is not None
        self._frame = frame
        self._no_speech_prob = no_speech_prob
        self._may_rewind = may_rewind
        self._open: list[Delta] = []
        self._closed_frame = 0
        self.next_frame = min(frame + job.recording.window_frames, job.recording.frames)

    def take(self, delta: Delta) -> Iterator[Heard]:
        if delta.finish_reason != "stop":
            if self._open and self._is_time(self._open[-1]) and self._is_time(delta):
                self._closed_frame = self._frame_of(self._open[-1])
                yield from self._close(self._frame_of(self._open[0]), self._closed_frame)
            self._open.append(delta)
            yield from [delta] if self._is_text(delta) and not self._is_timed else ()
        if delta.finish_reason and self._open:
            yield from self._finish()

    def _finish(self) -> Iterator[Heard]:
        first, last = self._open[0], self._open[-1]
        is_closed = last is not first and self._is_time(last)
        if self._closed_frame and self._may_rewind and not is_closed:
            self.next_frame = self._closed_frame
        else:
            start_frame = self._frame_of(first) if self._closed_frame else self._frame
            yield from self._close(
                start_frame, self._frame_of(last) if is_closed else max(start_frame, self.next_frame)
            )

    def _close(self, start_frame: int, end_frame: int) -> Iterator[Heard]:
        deltas, self._open = self._open, []
        words = list(filter(self._is_text, deltas))
        yield from words if self._is_timed else ()
        if words:
            text = "".join(delta.text for delta in words)
            start_s, end_s = (round(frame * self._recording.frame_s, 3) for frame in (start_frame, end_frame))
            yield Segment(self._frame, start_s, end_s, deltas, text, self._no_speech_prob)

    def _is_text(self, delta: Delta) -> bool:
        return delta.token < self._recording.first_timestamp_id

    def _is_time(self, delta: Delta) -> bool:
        return self._is_timed and not self._is_text(delta)

    def _frame_of(self, timestamp: Delta) -> int:
        return self._frame + (timestamp.token - self._recording.first_timestamp_id) * FRAMES_PER_TIMESTAMP
