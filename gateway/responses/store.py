"""Stored responses, in a SQLite file that outlives any one gateway.

A response holds only its own items and points to the one before it, so a chain takes room in proportion to its length.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import MAX_BODY_BYTES
from greenroom.gateway.responses.items import Item

Result = TypeVar("Result")

MAX_RESPONSES = 10_000
MAX_STORED_BYTES = 1 << 30
MAX_CONVERSATION_BYTES = MAX_BODY_BYTES  # Its images are stored as they were sent.

# The log survives a killed process with no fsync, and the file isn't meant to survive the machine.
# Documents are a table apart because SQLite rewrites a whole row to change `used`.
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS responses (
    number INTEGER PRIMARY KEY AUTOINCREMENT, owner BLOB, id TEXT, parent INTEGER, outputs INTEGER, bytes INTEGER,
    used INTEGER, UNIQUE (owner, id)
);
CREATE INDEX IF NOT EXISTS responses_by_use ON responses (owner, used, number DESC, bytes);
CREATE TABLE IF NOT EXISTS documents (response INTEGER PRIMARY KEY REFERENCES responses ON DELETE CASCADE, data BLOB);
CREATE TABLE IF NOT EXISTS items (response INTEGER REFERENCES responses ON DELETE CASCADE, id TEXT, data BLOB);
CREATE INDEX IF NOT EXISTS items_by_response ON items (response);
CREATE INDEX IF NOT EXISTS items_by_id ON items (id);
"""
_CHAIN = """
WITH RECURSIVE chain (number, parent, outputs) AS (
    SELECT number, parent, outputs FROM responses WHERE owner = :owner AND id = :id
    UNION ALL SELECT r.number, r.parent, r.outputs FROM responses r JOIN chain ON r.number = chain.parent
)
"""
_decode_item: Callable[[bytes], Item] = msgspec.json.Decoder(Item).decode


class Record(NamedTuple):
    id: str
    previous_id: str | None
    history: Sequence[Item]
    inputs: Sequence[Item]
    outputs: Sequence[Item]
    document: dict[str, Any]


class Conversation(NamedTuple):
    """A chain's items: all that its last response was given, and what that answered."""

    inputs: list[Item]
    outputs: list[Item]


class Store:
    def __init__(self, path: Path, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._path = path
        self._max_responses = max_responses
        self._max_bytes = max_bytes
        self._thread = ThreadPoolExecutor(1, "store")

    async def put(self, owner: bytes, record: Record) -> None:
        await self._run(lambda: self._put(owner, record), writes=True)

    async def document(self, owner: bytes, response_id: str) -> bytes | None:
        query = "SELECT data FROM documents JOIN responses ON response = number WHERE owner = ? AND id = ?"
        data: bytes | None = await self._run(lambda: self._first(query, owner, response_id))
        return data

    async def delete(self, owner: bytes, response_id: str) -> bool:
        query = "DELETE FROM responses WHERE owner = ? AND id = ?"
        return await self._run(lambda: self._db.execute(query, (owner, response_id)).rowcount > 0, writes=True)

    async def conversation(self, owner: bytes, response_id: str) -> Conversation | None:
        """None unless the response and all before it are here."""
        return await self._run(lambda: self._conversation(owner, response_id))

    async def items(self, owner: bytes, item_ids: Iterable[str]) -> list[Item]:
        return await self._run(lambda: self._items(owner, item_ids))

    async def _run(self, work: Callable[[], Result], *, writes: bool = False) -> Result:
        def transact() -> Result:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transact)
        except sqlite3.OperationalError as error:
            reason = f"The store of responses failed: {error}. A request with `store: false` doesn't need it."
            raise ApiError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE) from error

    @cached_property
    def _db(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=30, isolation_level=None)  # A draining gateway shares the file.
        db.executescript(_SCHEMA)
        return db

    def _first(self, query: str, *values: object) -> Any:
        row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def _put(self, owner: bytes, record: Record) -> None:
        find = "SELECT number FROM responses WHERE owner = ? AND id = ?"
        if self._first(find, owner, record.id):  # A resumed stream has made the same response again.
            return
        parent = self._first(find, owner, record.previous_id)
        items = [*(() if parent else record.history), *record.inputs, *record.outputs]
        rows = [(item.id, msgspec.json.encode(item)) for item in items]
        document = msgspec.json.encode(record.document)
        number = self._db.execute(
            "INSERT INTO responses (owner, id, parent, outputs, bytes) VALUES (?, ?, ?, ?, ?)",
            (owner, record.id, parent, len(record.outputs), len(document) + sum(len(data) for _, data in rows)),
        ).lastrowid
        self._db.execute("INSERT INTO documents VALUES (?, ?)", (number, document))
        self._db.executemany("INSERT INTO items VALUES (?, ?, ?)", ((number, *row) for row in rows))
        # A chain is as young as its last response, or a long conversation would lose its start.
        touch = _CHAIN + "UPDATE responses SET used = :used WHERE number IN (SELECT number FROM chain)"
        self._db.execute(touch, {"owner": owner, "id": record.id, "used": number})
        self._evict()

    def _evict(self) -> None:
        """The oldest go first, of the key that takes the most room, so that no key can push out a modest one's."""
        query = "SELECT owner, count(*), sum(bytes) FROM responses GROUP BY owner"
        counts, sizes = {}, {}
        for owner, responses, size in self._db.execute(query):
            counts[owner], sizes[owner] = responses, size
        while (too_many := sum(counts.values()) > self._max_responses) or sum(sizes.values()) > self._max_bytes:
            owner = max(counts, key=(counts if too_many else sizes).__getitem__)
            oldest = "SELECT number, bytes FROM responses WHERE owner = ? ORDER BY used, number DESC LIMIT 1"
            number, size = self._db.execute(oldest, (owner,)).fetchone()
            self._db.execute("DELETE FROM responses WHERE number = ?", (number,))
            counts[owner] -= 1
            sizes[owner] -= size

    def _conversation(self, owner: bytes, response_id: str) -> Conversation | None:
        key = {"owner": owner, "id": response_id}
        chain = self._db.execute(_CHAIN + "SELECT parent, outputs FROM chain ORDER BY number", key).fetchall()
        if not chain or chain[0][0] is not None:
            return None
        query = _CHAIN + "SELECT data FROM chain JOIN items ON response = number ORDER BY items.rowid"
        items = [_decode_item(data) for (data,) in self._db.execute(query, key)]
        inputs = len(items) - chain[-1][1]
        return Conversation(items[:inputs], items[inputs:])

    def _items(self, owner: bytes, item_ids: Iterable[str]) -> list[Item]:
        query = """SELECT data FROM items CROSS JOIN responses ON response = number
                   WHERE items.id = ? AND owner = ? ORDER BY items.rowid DESC LIMIT 1"""
        items, total_bytes = [], 0
        for item_id in item_ids:
            if (data := self._first(query, item_id, owner)) is None:
                reason = f"Item with id '{item_id}' not found. Its response was not stored, or is no longer."
                raise ApiError(reason, "input", status=HTTPStatus.NOT_FOUND)
            total_bytes += len(data)
            check_conversation_size(total_bytes)
            items.append(_decode_item(data))
        return items


def check_conversation_size(size_bytes: int) -> None:
    if size_bytes > MAX_CONVERSATION_BYTES:
        reason = f"The conversation is over the limit of {MAX_CONVERSATION_BYTES} bytes."
        raise ApiError(reason, "input", status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
