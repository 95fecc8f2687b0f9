"""The supervisor's side of the store: it keeps each content's files open, and frees what nobody wants."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress

import anyio

from greenroom.actors.runtime.store import Files, Store, locked
from greenroom.messages.control import Keep

_SWEEP_INTERVAL_S = 1.0


class Keeper:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._fds: dict[str, dict[str, int]] = {}  # By digest, and then by name.
        self._unnamed: set[str] = set()  # At the last sweep.
        store.contents.mkdir()
        store.tables.mkdir()

    def put(self, files: Files) -> str:
        """For the supervisor's own use, before the first sweep."""
        with self.store.copy(files) as (keep, fds):
            self.keep(keep, list(map(os.dup, fds)))
        return keep.digest

    def keep(self, keep: Keep, fds: Sequence[int]) -> None:
        """Takes over the descriptors. Raises OSError if there is no room."""
        self._unnamed.discard(keep.digest)
        folder, kept = self.store.contents / keep.digest, self._fds.setdefault(keep.digest, {})
        try:
            named = dict(zip(keep.names, fds, strict=True))  # The kernel drops those past the process's limit.
            folder.mkdir(exist_ok=True)
            for name in named.keys() - kept.keys():
                (folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{named[name]}")
                kept[name] = named[name]
        except (OSError, ValueError) as error:
            if not kept:
                shutil.rmtree(folder, ignore_errors=True)
                del self._fds[keep.digest]
            raise OSError("no room for a content") from error
        finally:
            _close(set(fds) - set(kept.values()))

    def sweep(self) -> None:
        """A content gets until the next sweep after it loses its name, for whoever has just read that to hold it."""
        before, self._unnamed = self._unnamed, self._fds.keys() - self.store.named()
        for digest in before & self._unnamed:
            folder = self.store.contents / digest
            with suppress(BlockingIOError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if digest not in self.store.named():  # Its last holder may have named it a moment ago.
                    shutil.rmtree(folder)
                    _close(self._fds.pop(digest).values())

    async def keep_sweeping(self) -> None:
        while True:
            await anyio.sleep(_SWEEP_INTERVAL_S)
            with suppress(OSError):  # As when descriptors have run out. That must not end the server.
                self.sweep()


def _close(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
