"""The input file, read a line at a time, however its editor saved it."""

import io
import json
import os
import re
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import MAX_BODY_BYTES, parse_json
from greenroom.gateway.pooling.routes import BODIES

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *BODIES)

_PADDING = " \t\n\x00\x1a\ufeff\xa0\u200b"  # Files that were joined have byte-order marks inside, and DOS's end in ^Z.
_UNDECODED = re.compile("[\ud800-\udfff]")
_DUPLICATES_SHOWN = 5
_LONGEST_MODEL_NAME = 4096


class Line(NamedTuple):
    number: int
    digest: str  # Of its place among the requests and of what it says, but not of how it is spelled.
    custom_id: str | None
    url: str
    body: dict[str, Any]
    problem: str | None  # Why it can't be sent.


class Survey(NamedTuple):
    lines: int
    model: str | None  # The first that a line names, adapters aside.
    names_several: bool


class Source:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self._file = file
        self._stamp = self._take_stamp()
        encoding = json.detect_encoding(os.pread(file.fileno(), 4, 0))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(file, encoding, errors)

    def lines(self) -> Iterator[Line]:
        """From the start, without the blank ones."""
        place = 0
        for number, text in enumerate(self._texts(), 1):
            if text := text.strip(_PADDING):
                yield _parse(number, place, text)
                place += 1

    def survey(self, adapters: Collection[str] = ()) -> Survey:
        """Raises CommandError if an id is used twice. The ids are kept on disk, so that memory stays bounded."""
        self._refuse_one_document()
        count, models, repeats = 0, list[str](), list[str]()
        with closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for line in self.lines():
                count += 1
                model = line.body.get("model")
                if model and isinstance(model, str) and len(models) < 2 and model not in (*models, *adapters):
                    models.append(model[:_LONGEST_MODEL_NAME])
                try:
                    if line.custom_id is not None:
                        seen.execute("INSERT INTO ids VALUES (?, ?)", (line.custom_id, line.number))
                except sqlite3.IntegrityError:
                    (first,) = seen.execute("SELECT line FROM ids WHERE id = ?", (line.custom_id,)).fetchone()
                    repeats.append(f"lines {first} and {line.number} both have {str(line.custom_id)[:100]!r}")
                    if len(repeats) == _DUPLICATES_SHOWN:
                        break
        if repeats:
            raise CommandError(f"each custom_id in {self.path} must be different, but {'; '.join(repeats)}")
        if not count:
            raise CommandError(f"{self.path} holds no requests")
        return Survey(count, models[0] if models else None, len(models) > 1)

    def _refuse_one_document(self) -> None:
        """Each line of an array, or of indented JSON, would otherwise get an error row of its own."""
        first = next(filter(None, (text.strip(_PADDING) for text in self._texts())), "")
        if first == "{" or re.match(r"\[\s*(\{|$)", first):
            mend = f"jq -c '{'.' if first == '{' else '.[]'}'"
            raise CommandError(f"{self.path} must have one whole request on each line: `{mend}` converts it")

    def _texts(self) -> Iterator[str]:
        """Only CR and LF end a line. Of one that is too long, enough is kept to tell that it is."""
        try:
            self._text.seek(0)
            while True:
                text = rest = self._text.readline(MAX_BODY_BYTES + 2)
                while rest and not rest.endswith("\n"):
                    rest = self._text.readline(1 << 16)
                if self._take_stamp() != self._stamp:
                    raise CommandError(f"{self.path} changed while it was being read: run the command again")
                if not text:
                    return
                yield text
        except UnicodeError as error:
            raise CommandError(f"{self.path} starts as {self._text.encoding}, but is cut short or not text") from error

    def _take_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    with ExitStack() as files:
        try:
            file: IO[bytes] = files.enter_context(path.open("rb"))
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # It is read twice, and a pipe can't be.
                pipe, file = file, files.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
        except OSError as error:
            raise CommandError(f"can't read {path}: {error.strerror}") from error
        if os.pread(file.fileno(), 4, 0).startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):
            raise CommandError(f"{path} is compressed: unpack it first")
        yield Source(path, file)


def _parse(number: int, place: int, text: str) -> Line:
    document: dict[str, Any] = {}
    problem: str | None
    if len(text) > MAX_BODY_BYTES:
        problem = f"It is over the limit of {MAX_BODY_BYTES} bytes."
    elif _UNDECODED.search(text):
        problem = "It has bytes that aren't valid in the file's encoding. Save the file as UTF-8."
    else:
        try:
            document = parse_json(text.encode())
            problem = _fault(document)
        except ApiError as error:
            problem = error.message.replace("The body", "It", 1)
    said = msgspec.json.encode(document) if document else text.encode(errors="backslashreplace")
    digest = blake2b(b"%d %b" % (place, said), digest_size=16).hexdigest()
    custom_id = document["custom_id"] if isinstance(document.get("custom_id"), str) else None
    if problem:
        return Line(number, digest, custom_id, "", {}, problem)
    return Line(number, digest, custom_id, document["url"], document["body"], None)


def _fault(document: dict[str, Any]) -> str | None:
    if not isinstance(document.get("custom_id"), str):
        return "It needs a `custom_id` that is a string."
    if str(document.get("method", "POST")).upper() != "POST":
        return "Its `method` must be POST."
    if document.get("url") not in URLS:
        return f"Its `url` must be one of {', '.join(URLS)}."
    if not isinstance(document.get("body"), dict):
        return "It needs a `body` that is an object."
    return None
