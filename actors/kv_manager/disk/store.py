"""Pages by key, in a folder. Every method may block, suits any thread, and takes a disk's fault as a miss."""

import math
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from graphlib import TopologicalSorter
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import structlog

from greenroom.actors.kv_manager.disk import page_file
from greenroom.actors.kv_manager.disk.ledger import Ledger, open_ledger
from greenroom.actors.kv_manager.disk.shelves import Shelves, cost_bytes
from greenroom.actors.kv_manager.tree import page_identity
from greenroom.messages.plan import Plan

log = structlog.get_logger()

_QUIET_S = 60.0  # Between two log lines.
_KEPT_SHARE = 0.5  # Once so much of the limit is kept on request, further requests are ignored.
_LONGEST_KEEP_S = 365 * 86400


class Entry(NamedTuple):
    """A page's place in the prefix tree."""

    key: bytes
    parent: bytes | None
    keep_s: float = 0  # For so long from now, it goes only after every page that nobody asked to keep.


class DiskStore:
    def __init__(self, folder: Path, limit_bytes: int, plan: Plan) -> None:
        self._shelves = Shelves(folder)
        self._limit_bytes = limit_bytes
        self._identity = page_identity(plan)
        self._logged_s = -math.inf
        self.faults = 0
        self.size_bytes = 0  # Of all that the folder held when this store last changed it.

    def has(self, key: bytes) -> bool:
        """Only `read` tells whether the page is sound."""
        with self._forgiving():
            return self._shelves.path(self._name(key)).exists()
        return False

    def read(self, key: bytes, into: memoryview) -> bool:
        """A miss may zero `into`. A bad file is deleted, so that the page will be written again."""
        name = self._name(key)
        with self._forgiving():
            try:
                page_file.read(self._shelves.path(name), name, into)
            except FileNotFoundError:
                return False
            except page_file.BadPage:
                self._delete_files([name])
                raise
            return True
        return False

    def write(self, pages: Sequence[tuple[Entry, memoryview]]) -> int:
        """Pages may come in any order. Those that are there already are only touched. Returns how many were written."""
        contents, written = {entry.key: page for entry, page in pages}, 0
        entries = _heads_first(entry for entry, _ in pages)
        with self._forgiving(), self._editing() as ledger:
            room_bytes = ledger.size_bytes + self._shelves.room_bytes()
            new = {}
            for entry in entries:
                if not self._shelves.path(name := self._name(entry.key)).exists():
                    new[name] = contents[entry.key]
                    ledger.add(name, self._parent_name(entry), cost_bytes(new[name].nbytes))
            self._promote(ledger, entries)
            if room_bytes < min(ledger.size_bytes, self._limit_bytes):
                self._report("the disk is nearly full, so the cache stays below its limit")
            for name in self._trim(ledger, min(room_bytes, self._limit_bytes)):
                new.pop(name, None)
            ledger.commit()
            with self._forgiving():
                for name, page in new.items():
                    self._shelves.put(name, page)
                    written += 1
            ledger.remove(list(new)[written:])  # Or each failed write would push out more of the sound pages.
        return written

    def touch(self, entries: Iterable[Entry]) -> None:
        """These have been of use, and so have their ancestors."""
        with self._forgiving(), self._editing() as ledger:
            self._promote(ledger, _heads_first(entries))
            self._trim(ledger, self._limit_bytes)

    def discard(self, keys: Iterable[bytes]) -> None:
        """Deletes these pages and all that follow them."""
        names = [self._name(key) for key in keys]
        self._delete_files(names)  # This much works with no ledger.
        with self._forgiving(), self._editing() as ledger:
            for name in names:
                self._remove(ledger, ledger.with_descendants(name))

    def _promote(self, ledger: Ledger, entries: list[Entry]) -> None:
        now_ns = time.time_ns()
        asked = any(entry.keep_s for entry in entries)
        longest_s = _LONGEST_KEEP_S if asked and ledger.bytes_above(now_ns) < _KEPT_SHARE * self._limit_bytes else 0
        for entry in entries:
            ledger.link(self._name(entry.key), self._parent_name(entry))
        for entry in reversed(entries):  # From the tips, each path is walked only once.
            ledger.promote(self._name(entry.key), now_ns + int(min(entry.keep_s, longest_s) * 1e9))

    def _trim(self, ledger: Ledger, limit_bytes: int) -> list[bytes]:
        self._remove(ledger, names := ledger.excess(limit_bytes))
        return names

    def _remove(self, ledger: Ledger, names: list[bytes]) -> None:
        self._delete_files(names)
        ledger.remove(names)

    def _delete_files(self, names: list[bytes]) -> None:
        for name in names:
            with self._forgiving():  # One that won't go mustn't stop all eviction.
                self._shelves.path(name).unlink(missing_ok=True)

    def _name(self, key: bytes) -> bytes:
        """It depends on the model, so that models can share a folder."""
        return blake2b(key, key=self._identity, digest_size=page_file.NAME_BYTES).digest()

    def _parent_name(self, entry: Entry) -> bytes | None:
        return entry.parent and self._name(entry.parent)

    @contextmanager
    def _editing(self) -> Iterator[Ledger]:
        shelves = self._shelves
        with shelves.locked(), open_ledger(shelves.home / "ledger.sqlite", shelves.survey) as ledger:
            yield ledger
            self.size_bytes = ledger.size_bytes

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except page_file.BadPage as error:
            self._report(f"a page's file is bad: {error}")
        except (OSError, sqlite3.Error) as error:
            self._report(getattr(error, "strerror", None) or str(error))

    def _report(self, cause: str) -> None:
        self.faults += 1
        if time.monotonic() >= self._logged_s + _QUIET_S:
            self._logged_s, folder = time.monotonic(), str(self._shelves.home)
            log.warning("the KV cache's folder has a fault", cause=cause, folder=folder, faults_so_far=self.faults)


def _heads_first(entries: Iterable[Entry]) -> list[Entry]:
    by_key: dict[bytes | None, Entry] = {entry.key: entry for entry in entries}
    order = TopologicalSorter({key: [entry.parent] for key, entry in by_key.items()}).static_order()
    return [by_key[key] for key in order if key in by_key]
