"""The prefix cache's disk tier: a file for each page, and a ledger that keeps the folder to its size."""

from greenroom.actors.kv_manager.disk.store import DiskStore, Entry

__all__ = ["DiskStore", "Entry"]
