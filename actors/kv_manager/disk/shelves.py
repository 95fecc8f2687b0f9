"""Where the pages' files lie: on 256 shelves, by the first byte of their names. No other file is ever touched."""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenroom.actors.kv_manager.disk import page_file
from greenroom.actors.runtime.disk_folder import home_in, make_home

LOCK_WAIT_S = 10.0

_LOCK_POLL_S = 0.005
_BLOCK_BYTES = 4096
_ROW_BYTES = 256  # What a page adds to the ledger and to its shelf's directory.
_MOST_SPARE_BYTES = 256 << 20
_FILE_NAME = re.compile(rf"[0-9a-f]{{{2 * page_file.NAME_BYTES}}}\.kv")


def cost_bytes(page_bytes: int) -> int:
    """What a page takes of the size limit."""
    return -(-(page_file.HEADER_BYTES + page_bytes) // _BLOCK_BYTES) * _BLOCK_BYTES + _ROW_BYTES


class Shelves:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.home = home_in(folder)

    def path(self, name: bytes) -> Path:
        return self.home.joinpath(name[:1].hex(), f"{name.hex()}.kv")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Admits one writer, of any thread or server. The lock ends with its holder, but a holder may be stuck."""
        fd = os.open(make_home(self._folder), os.O_RDONLY)
        try:
            deadline_s = time.monotonic() + LOCK_WAIT_S
            while not _try_lock(fd):
                if time.monotonic() > deadline_s:
                    raise TimeoutError(f"another writer has held the folder for {LOCK_WAIT_S:g} s")
                time.sleep(_LOCK_POLL_S)
            yield
        finally:
            os.close(fd)

    def put(self, name: bytes, page: memoryview) -> None:
        """Needs the lock. Readers see all of the file or none, and a writer that dies leaves only the one draft."""
        draft, path = self.home / "draft", self.path(name)
        draft.unlink(missing_ok=True)
        try:
            page_file.write(draft, name, page)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            draft.replace(path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise

    def room_bytes(self) -> int:
        """How much more the file system can give, with some left for other programs. It may be negative."""
        usage = shutil.disk_usage(self.home)
        return usage.free - min(usage.total // 100, _MOST_SPARE_BYTES)

    def survey(self) -> Iterator[tuple[bytes, int, int]]:
        for shelf in (self.home / f"{number:02x}" for number in range(256)):
            for file in list(os.scandir(shelf)) if shelf.is_dir() else ():
                if _FILE_NAME.fullmatch(file.name) and file.name.startswith(shelf.name):
                    with suppress(FileNotFoundError):  # A reader deletes a bad page without the lock.
                        found = file.stat(follow_symlinks=False)
                        size_bytes = cost_bytes(found.st_size - page_file.HEADER_BYTES)
                        yield bytes.fromhex(file.name.removesuffix(".kv")), size_bytes, found.st_mtime_ns


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
