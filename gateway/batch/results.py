"""The output file: a row for each request, in order. It is also all that a run needs in order to resume."""

import fcntl
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from greenroom.gateway.batch.source import Line, Source
from greenroom.gateway.cli.errors import CommandError
from greenroom.messages.base import UNREADABLE

FORMAT_VERSION = 1

_ELSEWHERE = "It is unchanged: choose another -o, or delete it to start afresh"


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: Any


class Problem(msgspec.Struct):
    code: str
    message: str
    line: int


class Mark(msgspec.Struct):
    version: int
    model: str | None = None  # What --model was.


class Row(msgspec.Struct):
    """OpenAI's, and a field that its readers ignore. The id tells which request the row answers."""

    id: str
    custom_id: str | None
    response: Response | None
    error: Problem | None
    greenroom: Mark


class _Versioned(msgspec.Struct):
    greenroom: Mark


class Results:
    def __init__(self, path: Path, fd: int, model: str | None) -> None:
        self.rows = 0
        self.errors = 0
        self._path = path
        self._fd = fd
        self._mark = Mark(FORMAT_VERSION, model)

    def resume(self, source: Source) -> Iterator[Line]:
        """Checks every row against its line before changing anything. Returns the lines that have no row yet."""
        lines = source.lines()
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            return lines
        with open(self._fd, "rb", closefd=False) as file:
            data = b"\n"
            for number, data in enumerate(file, 1):
                if not data.strip():
                    continue
                line = next(lines, None)
                if line and _is_torn(data, line):
                    os.ftruncate(self._fd, file.seek(-len(data), io.SEEK_END))
                    return chain([line], lines)
                self._count(self._check(number, data, line, source.path))
        if not data.endswith(b"\n"):
            self._write(b"\n")
        return lines

    def add(self, line: Line, response: Response | None, error: Problem | None) -> None:
        row = Row(_row_id(line), line.custom_id, response, error, self._mark)
        data = msgspec.json.encode(row)
        for separator in "\x85\u2028\u2029":  # Readers that use `splitlines` would cut a row there.
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
        self._write(data + b"\n")
        self._count(row)

    def _check(self, number: int, data: bytes, line: Line | None, source: Path) -> Row:
        try:
            version = msgspec.json.decode(data, type=_Versioned).greenroom.version
            if version != FORMAT_VERSION:
                raise CommandError(f"{self._path} has format version {version}, not {FORMAT_VERSION}. {_ELSEWHERE}")
            row = msgspec.json.decode(data, type=Row)
        except UNREADABLE:
            reason = f"{self._path} exists, and its line {number} is not a row that `greenroom batch` wrote"
            raise CommandError(f"{reason}. {_ELSEWHERE}") from None
        if line is None or row.id != _row_id(line):
            place = f"line {line.number} of {source}" if line else f"anything in {source}, which is shorter"
            reason = f"{self._path} was made from another input: its line {number} doesn't answer {place}"
            raise CommandError(f"{reason}. {_ELSEWHERE}")
        if row.greenroom.model != self._mark.model:
            flag = f"--model {row.greenroom.model!r}" if row.greenroom.model else "no --model"
            raise CommandError(f"{self._path} was begun with {flag}. {_ELSEWHERE}")
        return row

    def _count(self, row: Row) -> None:
        self.rows += 1
        self.errors += row.error is not None

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            raise CommandError(f"can't write to {self._path}: {error.strerror}. The same command resumes") from error


@contextmanager
def open_results(path: Path, source: Path, model: str | None) -> Iterator[Results]:
    try:
        if path.is_file() and path.samefile(source):
            raise CommandError(f"{path} is the input file: choose another -o")
        resumable = path.is_file() or not path.exists()
        fd = os.open(path, os.O_CREAT | os.O_APPEND | (os.O_RDWR if resumable else os.O_WRONLY), 0o666)
    except OSError as error:
        raise CommandError(f"can't write to {path}: {error.strerror}") from error
    try:
        if resumable:
            _lock(fd, path)
        yield Results(path, fd, model)
        if resumable:
            os.fsync(fd)
    finally:
        os.close(fd)


def _lock(fd: int, path: Path) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        busy = isinstance(error, BlockingIOError)
        raise CommandError(
            f"another job is writing to {path}" if busy else f"can't lock {path}: {error.strerror}"
        ) from error


def _row_id(line: Line) -> str:
    return f"batch_req_{line.digest}"


def _is_torn(data: bytes, line: Line) -> bool:
    """Whether this is the start of that line's row, and no more. Nothing else is ever removed."""
    opening = b'{"id":"%b"' % _row_id(line).encode()
    if data.endswith(b"\n") or not opening.startswith(data[: len(opening)]):
        return False
    try:
        msgspec.json.decode(data)
    except UNREADABLE:
        return True
    return False
