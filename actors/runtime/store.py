"""The content-addressed store, as any process uses it. A content is a few files, known by a digest of them all.

The bytes are in files with no name, which the supervisor keeps open. So they outlive any actor, and go with the
server however it ends. The run folder has a folder of links to them for each content, and tables that name contents.
A content stays for as long as a table names it or a process holds it. A hold is a lock, so it ends with its holder.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import IO

import msgspec

from greenroom.actors.runtime.rendezvous import call_supervisor
from greenroom.messages.control import Done, Keep

Files = Mapping[str, IO[bytes]]

_BLOCK_BYTES = 1 << 20


class Missing(Exception):
    """The store doesn't have a content, or no longer does."""


class Label(msgspec.Struct, frozen=True):
    """What a table says of a name."""

    digest: str
    origin: str
    created_s: int


Table = dict[str, Label]
_decode_table = msgspec.msgpack.Decoder(Table).decode


class Store:
    def __init__(self, run_folder: Path) -> None:
        self.contents = run_folder / "contents"
        self.tables = run_folder / "tables"
        self._run_folder = run_folder

    @contextmanager
    def put(self, files: Files) -> Iterator[str]:
        """Copies the files in, which is slow, and holds them. Gives their digest."""
        with self.copy(files) as (keep, fds), self._kept(keep, fds):
            yield keep.digest

    def add(self, digest: str, files: Files) -> None:
        """Puts files that were derived from a content beside its own, to go when it does. Hold it meanwhile."""
        with self._blanks(files) as copies:
            for name, copy in copies.items():
                shutil.copyfileobj(files[name], copy, _BLOCK_BYTES)
                copy.flush()
            with self._kept(Keep(digest, tuple(copies)), [copy.fileno() for copy in copies.values()]):
                pass

    @contextmanager
    def copy(self, files: Files) -> Iterator[tuple[Keep, list[int]]]:
        """The digest is of what was copied, so it is right even if the originals are being changed."""
        with self._blanks(files) as copies:
            yield Keep(digest_of(files, copies), tuple(copies)), [copy.fileno() for copy in copies.values()]

    @contextmanager
    def hold(self, digest: str) -> Iterator[Path]:
        """Gives the folder that has its files."""
        folder = self.contents / digest
        with ExitStack() as stack:
            try:
                fd = stack.enter_context(locked(folder, fcntl.LOCK_SH))
                present = os.path.samestat(os.fstat(fd), folder.stat())  # It may have been freed during the wait.
            except FileNotFoundError:
                present = False
            if not present:
                raise Missing(f"the store has no content {digest}")
            yield folder

    def table(self, kind: str) -> Table:
        try:
            return _decode_table((self.tables / kind).read_bytes())
        except FileNotFoundError:
            return {}

    @contextmanager
    def editing(self, kind: str) -> Iterator[Table]:
        """The changes take effect together, unless the block raises. Hold a content while you give it a name."""
        with locked(self.tables, fcntl.LOCK_EX):
            yield (table := self.table(kind))
            draft = self._run_folder / "table.draft"
            draft.write_bytes(msgspec.msgpack.encode(table))
            draft.replace(self.tables / kind)

    def named(self) -> set[str]:
        return {label.digest for path in self.tables.iterdir() for label in self.table(path.name).values()}

    @contextmanager
    def _kept(self, keep: Keep, fds: list[int]) -> Iterator[None]:
        with closing(call_supervisor(self._run_folder)) as link:
            link.send(keep, fds)
            if not isinstance(link.wait()[0], Done):
                raise OSError("the supervisor has no room for more open files")
            yield  # The supervisor holds it until the link closes.

    @contextmanager
    def _blanks(self, names: Iterable[str]) -> Iterator[Files]:
        with ExitStack() as stack:
            yield {name: stack.enter_context(tempfile.TemporaryFile(dir=self._run_folder)) for name in names}


def digest_of(files: Files, copies: Files | None = None) -> str:
    whole = sha256()
    for name in sorted(files):
        part = sha256()
        while block := files[name].read(_BLOCK_BYTES):
            part.update(block)
            if copies:
                copies[name].write(block)
                copies[name].flush()
        whole.update(name.encode() + b"\0" + part.digest())
    return whole.hexdigest()[:32]


@contextmanager
def locked(folder: Path, operation: int) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, operation)
        yield fd
    finally:
        os.close(fd)
