"""From a stored file to its arrays. Decoders are native code that reads a stranger's bytes, so each runs apart."""

from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Protocol

from greenroom.actors.runtime.album import Album
from greenroom.actors.runtime.media import MediaStore
from greenroom.actors.runtime.store import Store
from greenroom.actors.tokenizer.apart import Thwarted, run_apart
from greenroom.messages.control import Setup
from greenroom.messages.media import Medium
from greenroom.messages.plan import Plan
from greenroom.models.errors import ModelError
from greenroom.models.processors.processor import MediaError, Prepared, Processor
from greenroom.models.processors.registry import load_processor

MAX_DECODE_S = 120
MAX_DECODE_BYTES = 4 << 30
MAX_STORED_BYTES = 8 << 30  # Of all requests' arrays. The foyer's own come to about half of it at most.


class Decoder(Protocol):
    def decode(self, medium: Medium, request_id: str) -> int:
        """Slow, unless the arrays are stored already. Returns their size in bytes."""

    def fetch(self, medium: Medium) -> Prepared: ...


class StoreDecoder:
    def __init__(self, store: MediaStore, processor: Processor, album: Album | None) -> None:
        self._store = store
        self._processor = processor
        self._album = album

    def decode(self, medium: Medium, request_id: str) -> int:
        with self._store.hold(medium.digest) as arrays:
            try:
                if not arrays.exists():
                    self._decode_apart(medium)
            except (MediaError, Thwarted) as error:
                if self._album:
                    self._album.keep_failure(medium.digest, request_id, error)
                raise
            if self._album:
                self._album.keep_arrays(medium.digest, arrays)
            return arrays.stat().st_size

    def fetch(self, medium: Medium) -> Prepared:
        return Prepared(medium, self._store.fetch(medium.digest))

    def _decode_apart(self, medium: Medium) -> None:
        if self._store.arrays_bytes() > MAX_STORED_BYTES:
            raise Thwarted(f"The server is overloaded: it holds about {MAX_STORED_BYTES} bytes of decoded media.")
        run_apart(partial(self._prepare, medium), MediaError, "Decoding the file", MAX_DECODE_S, MAX_DECODE_BYTES)

    def _prepare(self, medium: Medium) -> None:
        try:
            self._store.prepare(medium, self._processor.prepare)
        except (MediaError, MemoryError, OSError):  # A processor lets no OSError through that is the file's fault.
            raise
        except Exception as error:
            raise MediaError(f"Decoding the file failed: {type(error).__name__}.") from error


class AlbumDecoder:
    """For a replay."""

    def __init__(self, album: Album) -> None:
        self._album = album

    def decode(self, medium: Medium, request_id: str) -> int:
        self._album.repeat_failure(medium.digest, request_id, MediaError, Thwarted)
        return self._album.find(medium.digest).stat().st_size

    def fetch(self, medium: Medium) -> Prepared:
        return Prepared(medium, self._album.fetch(medium.digest))


def open_decoder(setup: Setup, plan: Plan) -> Decoder | None:
    """None for a model that reads only text."""
    if not (plan.model.senses and (processor := load_processor(Path(plan.folder)))):
        return None
    album = Album(setup.options, plan.fingerprint) if setup.options.record else None
    return StoreDecoder(MediaStore(Store(Path(setup.run_folder)), plan.fingerprint), processor, album)


def preload_decoders(folder: Path) -> None:
    """Or each child would import them again. What is missing is told to whoever first needs it."""
    with suppress(ImportError, ModelError):
        if load_processor(folder):
            for name in ("safetensors.numpy", "av"):
                with suppress(ImportError):
                    import_module(name)
            import_module("PIL.Image").init()
