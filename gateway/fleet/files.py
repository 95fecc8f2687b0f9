"""Contents on their way from a front's store to a node's."""

import asyncio
import tempfile
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, get_args

from greenroom.actors.runtime.store import Missing, Store
from greenroom.gateway.fleet.line import FRAME_BYTES
from greenroom.messages.media import MediaKind
from greenroom.messages.sessions import Portion
from greenroom.models.adapters.files import ADAPTER_FILES

MAX_CONTENT_BYTES = 16 << 30

_NAMES = (*get_args(MediaKind), *ADAPTER_FILES)  # What is derived from these, each node makes for itself.
_PORTION_BYTES = FRAME_BYTES - 256  # With its letter, it fills one frame.
_THREADS = 2


def read_content(store: Store, digest: str) -> Generator[Portion, None, None]:
    """If it can't all be read, the node finds that what it got has another digest."""
    with suppress(Missing, OSError), store.hold(digest) as folder:
        for name in (name for name in _NAMES if (folder / name).exists()):
            with (folder / name).open("rb") as file:
                while data := file.read(_PORTION_BYTES):
                    yield Portion(digest, name, data)


class StoreShelves:
    def __init__(self, run_folder: Path, after_callback: Callable[[], None]) -> None:
        self.run_folder = run_folder
        self.store = Store(run_folder)
        self.threads = ThreadPoolExecutor(_THREADS, "shelves")
        self.after_callback = after_callback
        self._holds: dict[str, ExitStack] = {}

    def hold(self, digest: str) -> bool:
        hold = ExitStack()
        with suppress(Missing, OSError):
            if digest.isalnum():
                hold.enter_context(self.store.hold(digest))
                self._holds[digest] = hold
        return digest in self._holds

    def release(self, digest: str) -> None:
        self._holds.pop(digest).close()

    def receive(self, digest: str) -> "FileDelivery":
        return FileDelivery(self, digest)


class FileDelivery:
    def __init__(self, shelves: StoreShelves, digest: str) -> None:
        self._shelves = shelves
        self._digest = digest
        self._files: dict[str, IO[bytes]] = {}
        self._open = ExitStack()
        self._size_bytes = 0
        self._problem: str | None = None

    def write(self, portion: Portion) -> None:
        self._size_bytes += len(portion.data)
        if portion.name not in _NAMES or self._size_bytes > MAX_CONTENT_BYTES:
            self._problem = f"it is no medium or adapter of at most {MAX_CONTENT_BYTES} bytes"
        if self._problem:
            return
        try:
            if portion.name not in self._files:
                file = self._open.enter_context(tempfile.TemporaryFile(dir=self._shelves.run_folder))  # noqa: SIM115
                self._files[portion.name] = file
            self._files[portion.name].write(portion.data)
        except OSError as error:
            self._problem = error.strerror or str(error)

    def keep(self, done: Callable[[str | None], None]) -> None:
        putting = asyncio.get_running_loop().run_in_executor(self._shelves.threads, self._put)
        putting.add_done_callback(partial(self._finish, done))

    def discard(self) -> None:
        with suppress(OSError):  # Closing writes what is buffered, and the disk may be full.
            self._open.close()

    def _put(self) -> str | None:
        if self._problem or not self._files:
            return self._problem or "the gateway could not read it"
        try:
            for file in self._files.values():
                file.seek(0)
            digest = self._open.enter_context(self._shelves.store.put(self._files))
        except OSError as error:
            return error.strerror or str(error)
        return None if digest == self._digest else "it arrived with another digest"

    def _finish(self, done: Callable[[str | None], None], putting: "asyncio.Future[str | None]") -> None:
        done(putting.result())
        self.discard()
        self._shelves.after_callback()
