"""The journal: what each core received and sent, in a form that can be run again.

A segment file is `MAGIC`, then records. A record is its length, that length's complement and its CRC-32 (32 bits
each, little-endian), then msgpack. The complement tells a damaged length from a record that was cut short. The first
record is a `Header`, with a snapshot, so every segment replays without the ones before it. A turn is two records:
`Received` goes to disk before the core runs, so that the message which crashed it is there too.
"""

import os
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from greenroom.actors.runtime.core import Core, Send
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor
from greenroom.messages.control import Setup, Snapshot
from greenroom.messages.plan import Plan
from greenroom.messages.wire import MESSAGE_VERSION, CoreMessage, encode

log = structlog.get_logger()

FORMAT_VERSION = 1
MAGIC = b"greenroom journal %d\n" % FORMAT_VERSION

_FRAME = struct.Struct("<III")
_ALL_BITS = 0xFFFF_FFFF
_SEGMENTS_KEPT = 4  # For each actor, when all are full.
_MOST_SEGMENTS = 256  # For each actor, when restarts leave many short ones.


class JournalError(Exception):
    """A journal can't be read. The message is one line that names the cause."""


class Header(Message, frozen=True):
    message_version: int
    setup: Setup
    plan: Plan
    snapshot: Snapshot


class Received(Message, frozen=True):
    time_ns: int
    messages: Sequence[CoreMessage]


class Sent(Message, frozen=True):
    time_ns: int
    sends: Sequence[tuple[str, CoreMessage, int]]


class Recorder:
    """Writes one incarnation's journal. A disk that fails stops the recording, and nothing else."""

    def __init__(self, core: Core[Any], setup: Setup) -> None:
        assert setup.options.record
        self._core = core
        self._setup = replace(setup, options=replace(setup.options, api_key=()))
        self._folder = replica_folder(Path(setup.options.record), setup.replica_label)
        self._share_bytes = setup.options.record_max_bytes // len(Actor)
        self._fd = -1
        self._room_bytes = 0
        self._failed = False

    def received(self, messages: Sequence[CoreMessage]) -> None:
        self._append(Received(time.time_ns(), messages))

    def sent(self, sends: Sequence[Send]) -> None:
        self._append(Sent(time.time_ns(), sends))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _append(self, record: Received | Sent) -> None:
        if self._failed:
            return
        try:
            if self._room_bytes <= 0 and isinstance(record, Received):
                self._start_segment()
            self._room_bytes -= self._write(_frame(record))
        except OSError as error:
            self._failed = True
            log.error("recording has stopped", error=error.strerror)

    def _start_segment(self) -> None:
        header = _frame(Header(MESSAGE_VERSION, self._setup, self._core.plan, self._core.snapshot()))
        # A segment holds at least as much as its snapshot, or a large state would be written again at every turn.
        self._room_bytes = max(self._share_bytes // _SEGMENTS_KEPT, len(header))
        self._delete_oldest(keep_bytes=self._share_bytes - len(header) - self._room_bytes)
        self.close()
        if self._setup.replica_label is not None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
        path = self._folder / f"{self._core.actor}-{time.time_ns()}.journal"
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._write(MAGIC + header)

    def _delete_oldest(self, keep_bytes: int) -> None:
        for path in reversed(segments(self._folder, self._core.actor)):
            with suppress(FileNotFoundError):  # A draining gateway and its successor tidy the same files.
                keep_bytes -= max(path.stat().st_size, self._share_bytes // _MOST_SEGMENTS)
                if keep_bytes < 0:
                    path.unlink()

    def _write(self, data: bytes) -> int:
        written = 0
        while written < len(data):
            written += os.write(self._fd, data[written:])
        return written


def replica_folder(folder: Path, replica: int | None) -> Path:
    """Within its model's. The media stay there, since one replica's tokenizer decodes them for another's executor."""
    return folder if replica is None else folder / f"replica-{replica}"


def segments(folder: Path, actor: Actor) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(f"{actor}-[0-9]*.journal"))


def read_records(path: Path) -> Iterator[bytes]:
    """The msgpack of each whole record. A last one that a kill cut short is left out; damage is an error."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:  # The server is still running, and has just deleted it.
        return
    except OSError as error:
        raise JournalError(f"can't read {path}: {error.strerror}") from error
    written_bytes = len(data.rstrip(b"\0"))  # Power loss can leave zeros in place of the end.
    if not data.startswith(MAGIC):
        if MAGIC.startswith(data[:written_bytes]):
            return
        if data.startswith(MAGIC.rstrip(b"0123456789\n")):
            raise JournalError(f"{path} is in another journal format; this Greenroom reads format {FORMAT_VERSION}")
        raise JournalError(f"{path} is not a Greenroom journal")
    offset = len(MAGIC)
    while offset + _FRAME.size <= written_bytes:
        length, complement, checksum = _FRAME.unpack_from(data, offset)
        end = offset + _FRAME.size + length
        record = data[offset + _FRAME.size : end]
        if length ^ complement == _ALL_BITS and len(record) == length and zlib.crc32(record) == checksum:
            yield record
            offset = end
        elif length ^ complement == _ALL_BITS and end > written_bytes:
            return
        else:
            raise JournalError(f"{path} is damaged at byte {offset}")


decode_record = msgspec.msgpack.Decoder(Header | Received | Sent).decode


def _frame(record: Message) -> bytes:
    data = encode(record)
    return _FRAME.pack(len(data), len(data) ^ _ALL_BITS, zlib.crc32(data)) + data
