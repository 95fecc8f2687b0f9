"""What the folder holds and what goes first, for every server that shares it. Reading a page doesn't need it.

A page's rank is the time when it was last used, or until when it is to be kept. The lowest goes first. A page always
outranks those that follow it, so a prefix's head outlives its tail.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_LOCK_WAIT_S = 2.0
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 1048576;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS pages (
    name BLOB PRIMARY KEY, parent BLOB, origin BLOB, size_bytes INTEGER NOT NULL, rank_ns INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_rank ON pages (rank_ns);
CREATE INDEX IF NOT EXISTS by_parent ON pages (parent);
CREATE TABLE IF NOT EXISTS totals (size_bytes INTEGER NOT NULL);
INSERT INTO totals SELECT 0 WHERE NOT EXISTS (SELECT * FROM totals);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON pages
    BEGIN UPDATE totals SET size_bytes = size_bytes + new.size_bytes; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON pages
    BEGIN UPDATE totals SET size_bytes = size_bytes - old.size_bytes; END;
COMMIT;
"""


class Entry(NamedTuple):
    """A page's place in the prefix tree."""

    key: bytes
    parent: bytes | None
    keep_s: float = 0  # For so long from now, it goes only after every page that nobody asked to keep.


class Ledger:
    def __init__(self, path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600)) if not path.exists() else None
        self._db = sqlite3.connect(path, _LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @property
    def size_bytes(self) -> int:
        return int(self._db.execute("SELECT size_bytes FROM totals").fetchone()[0])

    def add(self, name: bytes, parent: bytes | None, origin: bytes, size_bytes: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO pages VALUES (?, ?, ?, ?, 0)", (name, parent, origin, size_bytes))

    def remove(self, names: Iterable[bytes]) -> None:
        self._db.executemany("DELETE FROM pages WHERE name = ?", [(name,) for name in names])

    def promote(self, name: bytes | None, rank_ns: int) -> None:
        query = "UPDATE pages SET rank_ns = ?1 WHERE name = ?2 AND rank_ns < ?1 RETURNING parent"
        while rows := self._db.execute(query, (rank_ns, name)).fetchall():
            name, rank_ns = rows[0][0], rank_ns + 1

    def lowest(self, size_bytes: int) -> list[bytes]:
        names: list[bytes] = []
        for name, freed_bytes in self._db.execute("SELECT name, size_bytes FROM pages ORDER BY rank_ns"):
            if size_bytes <= 0:
                break
            names.append(name)
            size_bytes -= freed_bytes
        return names

    def written_by(self, origin: bytes) -> list[bytes]:
        return [name for (name,) in self._db.execute("SELECT name FROM pages WHERE origin = ?", (origin,))]

    def with_descendants(self, names: Sequence[bytes]) -> set[bytes]:
        found, coming = set(), list(names)
        while coming:
            if (name := coming.pop()) not in found:
                found.add(name)
                coming += [child for (child,) in self._db.execute("SELECT name FROM pages WHERE parent = ?", (name,))]
        return found
