"""A little shared memory for each process, which the supervisor can read even if it hangs or has died."""

import mmap
from collections.abc import Sequence

import msgspec

from greenroom.kernels.memfd import create_memfd
from greenroom.messages.cast import Actor, Suspect
from greenroom.messages.wire import encode

_PROGRESS, _QUEUE_DEPTH, _SUSPECT_BYTES = range(3)
_SENT: dict[str, int] = {actor.value: field for field, actor in enumerate(Actor, 3)}
_HEADER_BYTES = 8 * (3 + len(_SENT))
_BOARD_BYTES = 1 << 17  # Room for the suspects of the largest step.


class Board:
    def __init__(self, fd: int | None = None) -> None:
        """Map a descriptor from `create_board_fd`. With none, the board is one that nobody watches."""
        self._memory = memoryview(bytearray(_BOARD_BYTES) if fd is None else mmap.mmap(fd, _BOARD_BYTES))
        self._fields = self._memory[:_HEADER_BYTES].cast("Q")

    def close(self) -> None:
        """A mapping holds a descriptor, which would otherwise wait for the collector."""
        self._memory = memoryview(bytearray(self._memory[:_HEADER_BYTES]))
        self._fields = self._memory.cast("Q")

    @property
    def progress_counter(self) -> memoryview:
        """The counter's eight bytes, for native code to increment in the middle of a step."""
        return self._memory[:8]

    @property
    def progress(self) -> int:
        return self._fields[_PROGRESS]

    def advance(self) -> None:
        self._fields[_PROGRESS] += 1

    @property
    def queue_depth(self) -> int:
        return self._fields[_QUEUE_DEPTH]

    @queue_depth.setter
    def queue_depth(self, depth: int) -> None:
        self._fields[_QUEUE_DEPTH] = depth

    @property
    def sent(self) -> dict[str, int]:
        """How many messages it has sent to each actor that has had any."""
        return {actor: self._fields[field] for actor, field in _SENT.items() if self._fields[field]}

    def count_sent(self, actor: Actor) -> None:
        self._fields[_SENT[actor]] += 1

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        data = self._memory[_HEADER_BYTES:][: self._fields[_SUSPECT_BYTES]]
        try:
            return msgspec.msgpack.decode(data, type=tuple[Suspect, ...])
        except (msgspec.DecodeError, UnicodeDecodeError):  # Empty, or scribbled on by the process as it died.
            return ()

    def work_on(self, suspects: Sequence[Suspect]) -> None:
        """Say which requests are to blame if this process dies now."""
        self.advance()
        self._fields[_SUSPECT_BYTES] = 0  # A kill in mid-write then names nobody.
        if suspects:
            data = encode(suspects)
            self._memory[_HEADER_BYTES : _HEADER_BYTES + len(data)] = data
            self._fields[_SUSPECT_BYTES] = len(data)


def create_board_fd() -> int:
    return create_memfd("board", _BOARD_BYTES)
