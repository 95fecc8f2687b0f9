"""From a stored file to its arrays. Decoders are native code that reads a stranger's bytes, so each runs apart."""

from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from greenroom.actors.runtime.media import MediaStore
from greenroom.actors.tokenizer.apart import run_apart
from greenroom.messages.media import Medium
from greenroom.models.errors import ModelError
from greenroom.models.processors.processor import MediaError, Prepared, Processor
from greenroom.models.processors.registry import load_processor

MAX_DECODE_S = 120
MAX_DECODE_BYTES = 4 << 30


class Decoder:
    def __init__(self, store: MediaStore, processor: Processor) -> None:
        self._store = store
        self._processor = processor

    def decode(self, medium: Medium) -> int:
        """Slow, unless the arrays are stored already. Returns their size in bytes."""
        if not self._store.prepared_bytes(medium.digest):
            run_apart(partial(self._prepare, medium), MediaError, "Decoding the file", MAX_DECODE_S, MAX_DECODE_BYTES)
        return self._store.prepared_bytes(medium.digest)

    def fetch(self, medium: Medium) -> Prepared:
        return Prepared(medium, self._store.fetch(medium.digest))

    def _prepare(self, medium: Medium) -> None:
        try:
            self._store.prepare(medium, self._processor.prepare)
        except (MediaError, MemoryError):
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise MediaError(f"Decoding the file failed: {cause}.") from error


def preload_decoders(folder: Path) -> None:
    """Or each child would import them again. What is missing is told to whoever first needs it."""
    with suppress(ImportError, ModelError):
        if load_processor(folder):
            for name in ("safetensors.numpy", "av"):
                with suppress(ImportError):
                    import_module(name)
            import_module("PIL.Image").init()
