"""Pages by key, in a folder. Every method may block, suits any thread, and takes a disk's fault as a miss."""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path

import structlog

from greenroom.actors.kv_manager.disk import page_file
from greenroom.actors.kv_manager.disk.ledger import Entry, Ledger
from greenroom.actors.runtime.disk_folder import home_in, make_home
from greenroom.messages.config import Plan

log = structlog.get_logger()


class DiskStore:
    def __init__(self, folder: Path, limit_bytes: int, plan: Plan) -> None:
        self._folder, self._home, self._limit_bytes = folder, home_in(folder), limit_bytes
        self._identity = blake2b(repr((plan.fingerprint, plan.model)).encode()).digest()
        self._revoked: set[bytes] = set()
        self._lock = threading.Lock()
        self._ledger: Ledger | None = None

    def has(self, key: bytes) -> bool:
        with self._forgiving():
            return self._path(self._name(key)).exists()
        return False

    def read(self, key: bytes, into: memoryview) -> bool:
        name = self._name(key)
        with self._forgiving():
            page_file.read(self._path(name), name, into, self._revoked)
            return True
        return False

    def write(self, pages: Sequence[tuple[Entry, memoryview]], origin: str) -> None:
        with self._forgiving(), self._editing() as ledger:
            for entry, page in pages:
                name = self._name(entry.key)
                if not (path := self._path(name)).exists():
                    path.parent.mkdir(mode=0o700, exist_ok=True)
                    page_file.write(path, name, _tag(origin), page)
                    ledger.add(name, entry.parent and self._name(entry.parent), _tag(origin), page.nbytes)
                ledger.promote(name, time.time_ns())
            self._remove(ledger, ledger.lowest(ledger.size_bytes - self._limit_bytes))

    def touch(self, entries: Iterable[Entry]) -> None:
        with self._forgiving(), self._editing() as ledger:
            for entry in entries:
                ledger.promote(self._name(entry.key), time.time_ns() + int(entry.keep_s * 1e9))

    def discard(self, keys: Iterable[bytes]) -> None:
        with self._forgiving(), self._editing() as ledger:
            self._remove(ledger, list(ledger.with_descendants([self._name(key) for key in keys])))

    def revoke(self, origin: str) -> None:
        self._revoked.add(_tag(origin))
        with self._forgiving(), self._editing() as ledger:
            self._remove(ledger, ledger.written_by(_tag(origin)))

    def close(self) -> None:
        with self._lock:
            if self._ledger:
                self._ledger.close()
            self._ledger = None

    def _remove(self, ledger: Ledger, names: list[bytes]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)
        ledger.remove(names)

    def _name(self, key: bytes) -> bytes:
        return blake2b(key, key=self._identity, digest_size=page_file.NAME_BYTES).digest()

    def _path(self, name: bytes) -> Path:
        return self._home / name[:1].hex() / f"{name.hex()}.kv"

    @contextmanager
    def _editing(self) -> Iterator[Ledger]:
        with self._lock:
            self._ledger = self._ledger or Ledger(make_home(self._folder) / "ledger.sqlite")
            with self._ledger.transaction():
                yield self._ledger

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, page_file.BadPage) as error:
            log.warning("the disk tier failed", cause=str(error))


def _tag(origin: str) -> bytes:
    return blake2b(origin.encode(), digest_size=page_file.ORIGIN_BYTES).digest()
