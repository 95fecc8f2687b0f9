"""Pages and stores for tests of the disk tier."""

import random

from greenroom.actors.kv_manager.disk import DiskStore, Entry
from greenroom.actors.kv_manager.disk.shelves import cost_bytes
from tests.toys import toy_plan

PAGE_BYTES = 5000
PLAN = toy_plan()


def open_store(folder, pages=100, plan=PLAN, page_bytes=PAGE_BYTES):
    return DiskStore(folder, pages * cost_bytes(page_bytes), plan)


def content(key, page_bytes=PAGE_BYTES):
    return random.Random(key).randbytes(page_bytes)


def path_of(prompt, length, keep_s=0):
    keys = [f"{prompt} {index}".encode() for index in range(length)]
    return [Entry(key, parent, keep_s) for key, parent in zip(keys, [None, *keys], strict=False)]


def write(store, entries, page_bytes=PAGE_BYTES):
    return store.write([(entry, memoryview(content(entry.key, page_bytes))) for entry in entries])


def hit(store, entry, page_bytes=PAGE_BYTES):
    """Whether the page came back, which it may only do with the right bytes. A miss must leave no stray ones."""
    page = bytearray(page_bytes)
    found = store.read(entry.key, memoryview(page))
    assert page == (content(entry.key, page_bytes) if found else bytes(page_bytes))
    return found


def hits(store, entries):
    return "".join("x" if hit(store, entry) else "." for entry in entries)


def page_files(folder):
    return sorted(folder.glob("*/??/*.kv"))
