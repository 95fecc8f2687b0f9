"""What the folder holds and what goes first, for every server that shares it. Reading a page doesn't need it.

A row is committed before its file is made, and deleted after its file is. So wherever a writer dies, every file is
counted. A page's rank is the time when it was last used, or until when it is to be kept, and the lowest goes first.
A page outranks those that follow it, so a prefix's head outlives its tail.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

_SCHEMA = (
    "CREATE TABLE pages (name BLOB PRIMARY KEY, parent BLOB, size_bytes INTEGER, rank_ns INTEGER) WITHOUT ROWID",
    "CREATE INDEX by_rank ON pages (rank_ns)",
    "CREATE INDEX by_parent ON pages (parent)",
    "CREATE TABLE total AS SELECT 0 AS size_bytes",
    "CREATE TRIGGER added AFTER INSERT ON pages BEGIN UPDATE total SET size_bytes = size_bytes + new.size_bytes; END",
    "CREATE TRIGGER gone AFTER DELETE ON pages BEGIN UPDATE total SET size_bytes = size_bytes - old.size_bytes; END",
    "PRAGMA user_version = 1",
)
# These say nothing against the ledger itself.
_MISHAPS = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY)

Survey = Callable[[], Iterable[tuple[bytes, int, int]]]  # Each file's name, size and time of writing in nanoseconds.


class Ledger:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def commit(self) -> None:
        self._db.commit()

    @property
    def size_bytes(self) -> int:
        return self._number("SELECT size_bytes FROM total")

    def bytes_above(self, rank_ns: int) -> int:
        return self._number("SELECT sum(size_bytes) FROM pages WHERE rank_ns > ?", rank_ns)

    def add(self, name: bytes, parent: bytes | None, size_bytes: int) -> None:
        self._db.execute("DELETE FROM pages WHERE name = ?", (name,))
        self._db.execute("INSERT INTO pages VALUES (?, ?, ?, 0)", (name, parent, size_bytes))
        self.promote(name, self._number("SELECT max(rank_ns) + 1 FROM pages WHERE parent = ?", name))

    def link(self, name: bytes, parent: bytes | None) -> None:
        """A page that a survey found has no known parent until it is used."""
        self._db.execute("UPDATE pages SET parent = ?2 WHERE name = ?1 AND parent IS NOT ?2", (name, parent))

    def promote(self, name: bytes, rank_ns: int) -> None:
        """Raises a page to at least this rank, and its ancestors above it."""
        seen = set()  # A damaged ledger might have a loop.
        while name not in seen:
            row = self._db.execute("SELECT parent FROM pages WHERE name = ? AND rank_ns < ?", (name, rank_ns))
            if not (found := row.fetchone()):
                return
            self._db.execute("UPDATE pages SET rank_ns = ? WHERE name = ?", (rank_ns, name))
            seen.add(name)
            name, rank_ns = found[0], rank_ns + 1

    def remove(self, names: Iterable[bytes]) -> None:
        rows = [(name,) for name in names]
        _require(self._db.executemany("DELETE FROM pages WHERE name = ?", rows).rowcount == len(rows))

    def excess(self, limit_bytes: int) -> list[bytes]:
        """The pages that must go for the rest to fit."""
        names, wanted_bytes = [], self.size_bytes - max(0, limit_bytes)
        _require(self.size_bytes >= 0)
        with closing(self._db.execute("SELECT name, size_bytes FROM pages ORDER BY rank_ns")) as rows:
            while wanted_bytes > 0 and (row := rows.fetchone()):
                names.append(row[0])
                wanted_bytes -= row[1]
        _require(wanted_bytes <= 0)
        return names

    def with_descendants(self, name: bytes) -> list[bytes]:
        below = (
            "SELECT name FROM pages WHERE name = ? UNION SELECT pages.name FROM pages JOIN below ON parent = below.name"
        )
        rows = self._db.execute(f"WITH RECURSIVE below(name) AS ({below}) SELECT name FROM below", (name,))
        return [found for (found,) in rows]

    def _number(self, query: str, *values: object) -> int:
        return int(self._db.execute(query, values).fetchone()[0] or 0)


@contextmanager
def open_ledger(path: Path, survey: Survey) -> Iterator[Ledger]:
    """For whoever holds the folder's lock. One that is missing is made from the files, and a damaged one is deleted."""
    try:
        if not path.exists():
            path.touch(0o600)
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("PRAGMA synchronous = NORMAL")
            if not db.execute("PRAGMA user_version").fetchone()[0]:
                _create(db, survey)
            yield Ledger(db)
    except (sqlite3.Error, TypeError, ValueError, AttributeError) as error:  # A flipped bit can change a value's type.
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _MISHAPS:
            raise
        path.unlink()
        raise sqlite3.DatabaseError("the ledger was damaged, and will be made again") from error


def _require(consistent: bool) -> None:
    """SQLite has no checksums."""
    if not consistent:
        raise sqlite3.DatabaseError


def _create(db: sqlite3.Connection, survey: Survey) -> None:
    db.execute("BEGIN")
    for statement in _SCHEMA:
        db.execute(statement)
    # Heads are written before their tails, so the latest goes first.
    db.executemany("INSERT INTO pages VALUES (?, NULL, ?, -?)", survey())
    db.commit()
