"""One page as a file: a header, then the page's bytes as they lie in the arena.

A file vouches for itself, so a reader needs no index and no lock, and a writer needs no fsync.
"""

import os
import struct
from pathlib import Path

from xxhash import xxh3_128

from greenroom.actors.runtime.disk_folder import FORMAT_VERSION

NAME_BYTES = 16

_MAGIC = b"GRKVPAGE"
_FIELDS = struct.Struct(f"<8sQ{NAME_BYTES}sQ")  # Magic, version, name, the page's size.
HEADER_BYTES = _FIELDS.size + xxh3_128().digest_size
# Neither a link nor a pipe in a page's place may lead elsewhere, or hang.
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


class BadPage(Exception):
    """The file isn't the page that was asked for."""


def write(path: Path, name: bytes, page: memoryview) -> None:
    """Makes a new file."""
    fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, name, page.nbytes)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _FLAGS, 0o600), "wb") as file:
        file.write(fields + _checksum(fields, page))
        file.write(page)


def read(path: Path, name: bytes, page: memoryview) -> None:
    """Leaves none of a bad file in `page`, where a kernel might meet it as NaN past a sequence's end."""
    fd = os.open(path, os.O_RDONLY | _FLAGS)
    try:
        _read(fd, name, page)
    except BadPage:
        page[:] = bytes(page.nbytes)
        raise
    finally:
        os.close(fd)


def _read(fd: int, name: bytes, page: memoryview) -> None:
    if os.fstat(fd).st_uid != os.geteuid():  # The folder may have been deleted, and made again by someone else.
        raise BadPage("it belongs to another user")
    header, excess = bytearray(HEADER_BYTES), bytearray(1)
    try:
        count_bytes = os.readv(fd, [header, page, excess])
    except OSError as error:
        raise BadPage(f"it can't be read ({error.strerror})") from None
    fields, checksum = bytes(header[: _FIELDS.size]), header[_FIELDS.size :]
    magic, version, found_name, size_bytes = _FIELDS.unpack(fields)
    if (magic, version) != (_MAGIC, FORMAT_VERSION):
        raise BadPage(f"it isn't a page of version {FORMAT_VERSION}")
    if found_name != name:
        raise BadPage("it holds another page")
    if not size_bytes == page.nbytes == count_bytes - HEADER_BYTES:
        raise BadPage("its size is wrong")
    if checksum != _checksum(fields, page):
        raise BadPage("its checksum is wrong")


def _checksum(fields: bytes, page: memoryview) -> bytes:
    checksum = xxh3_128(fields)
    checksum.update(page)
    return checksum.digest()
