import os
import random
import sqlite3
import struct
from contextlib import closing

import pytest
from xxhash import xxh3_128_digest

from greenroom.actors.kv_manager.disk import page_file
from tests.disks import PAGE_BYTES, content, hit, hits, open_store, page_files, path_of, write

NAME = bytes(range(16))
PAGE = b"the bytes of a page"
VERSION_1 = bytes.fromhex(
    "47524b5650414745 0100000000000000 000102030405060708090a0b0c0d0e0f 1300000000000000"
    "040d60194dd4d3e45d5af1e2fb383cd8"
)
LEDGER_1 = """
CREATE TABLE pages (name BLOB PRIMARY KEY, parent BLOB, size_bytes INTEGER, rank_ns INTEGER) WITHOUT ROWID;
CREATE INDEX by_rank ON pages (rank_ns);
CREATE INDEX by_parent ON pages (parent);
CREATE TABLE total AS SELECT 0 AS size_bytes;
CREATE TRIGGER added AFTER INSERT ON pages BEGIN UPDATE total SET size_bytes = size_bytes + new.size_bytes; END;
CREATE TRIGGER gone AFTER DELETE ON pages BEGIN UPDATE total SET size_bytes = size_bytes - old.size_bytes; END;
PRAGMA user_version = 1;
INSERT INTO pages VALUES (x'000102030405060708090a0b0c0d0e0f', NULL, 4352, 1700000000000000000);
"""
[ENTRY] = path_of("a", 1)


def test_the_bytes_of_version_1(tmp_path):
    """Folders in the field hold these. Other bytes need another version."""
    page_file.write(tmp_path / "page", NAME, memoryview(PAGE))
    assert (tmp_path / "page").read_bytes() == VERSION_1 + PAGE
    assert VERSION_1[40:] == xxh3_128_digest(VERSION_1[:40] + PAGE)
    page_file.read(tmp_path / "page", NAME, memoryview(page := bytearray(len(PAGE))))
    assert page == PAGE


def test_a_folder_of_version_1_is_counted_and_evicted_from(tmp_path):
    old = tmp_path / "greenroom-kv-v1" / "00" / f"{NAME.hex()}.kv"
    old.parent.mkdir(parents=True)
    old.write_bytes(VERSION_1 + PAGE)
    with closing(sqlite3.connect(old.parents[1] / "ledger.sqlite")) as db:
        db.executescript(LEDGER_1)
    store = open_store(tmp_path, 1)
    store.touch([])
    assert (old.exists(), store.size_bytes) == (True, 4352)
    write(store, [ENTRY])
    assert (old.exists(), store.faults) == (False, 0)


def flip(data, index, bit):
    return data[:index] + bytes([data[index] ^ 1 << bit]) + data[index + 1 :]


def mangled(data, other, draw):
    """Every bit of the header, then seeded damage of the kinds that disks and crashes do."""
    yield from (flip(data, index, bit) for index in range(page_file.HEADER_BYTES) for bit in range(8))
    yield from (data[:size] for size in range(page_file.HEADER_BYTES + 2))
    yield from (other, data[: page_file.HEADER_BYTES] + other[page_file.HEADER_BYTES :], data + data, data + b"\0")
    for _ in range(60):
        start = draw.randrange(len(data) - 32)
        stop = draw.randrange(start + 16, len(data))
        yield flip(data, stop, draw.randrange(8))
        yield data[:stop]
        yield data[:start] + bytes(stop - start) + data[stop:]
        yield data[:start] + other[start:stop] + data[stop:]
        yield data[:start] + data[stop:] + data[start:stop]
        yield draw.randbytes(draw.randrange(2 * len(data)))


def test_any_damage_is_a_miss_and_the_page_is_written_again(tmp_path):
    store = open_store(tmp_path)
    write(store, path_of("other", 1))
    [other] = page_files(tmp_path)
    write(store, [ENTRY])
    [path] = set(page_files(tmp_path)) - {other}
    for count, damaged in enumerate(mangled(path.read_bytes(), other.read_bytes(), random.Random(0)), 1):
        path.write_bytes(damaged)
        assert not hit(store, ENTRY)
        assert (path.exists(), store.faults) == (False, count)
    assert write(store, [ENTRY]) == 1
    assert hit(store, ENTRY)


def test_a_sound_page_of_a_later_version_is_a_miss(tmp_path):
    write(store := open_store(tmp_path), [ENTRY])
    [path] = page_files(tmp_path)
    data, page = path.read_bytes(), content(ENTRY.key)
    for version, expected in ((1, True), (2, False)):
        fields = data[:8] + struct.pack("<Q", version) + data[16:40]
        path.write_bytes(fields + xxh3_128_digest(fields + page) + page)
        assert hit(store, ENTRY) is expected


def test_another_users_page_is_a_miss(tmp_path, monkeypatch):
    write(store := open_store(tmp_path), [ENTRY])
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert not hit(store, ENTRY)


@pytest.mark.parametrize("page_bytes", [PAGE_BYTES - 1, PAGE_BYTES + 1])
def test_a_page_of_another_size_is_a_miss(tmp_path, page_bytes):
    write(store := open_store(tmp_path), [ENTRY])
    assert not hit(store, ENTRY, page_bytes)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path.with_name("moved"))])
def test_what_is_no_plain_file_is_a_miss_and_does_not_stop_eviction(tmp_path, make):
    write(store := open_store(tmp_path, 2), [ENTRY])
    [path] = page_files(tmp_path)
    moved = path.rename(path.with_name("moved"))
    make(path)
    assert not hit(store, ENTRY)
    write(store, later := path_of("b", 2))
    assert (hits(store, later), moved.exists()) == ("xx", True)
