"""A medium in the store: the client's file, and beside it the arrays that each model's processor made of it."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from greenroom.actors.runtime.store import Missing, Store
from greenroom.messages.media import MediaKind, Medium
from greenroom.models.processors.processor import Arrays

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ARRAYS = "arrays-"


class StoredArrays(Arrays):
    """They stay readable after the store has let go of them."""

    def __init__(self, path: Path) -> None:
        self._file: Any = safe_open(path, "np")

    def __getitem__(self, name: str) -> "NDArray[Any]":
        if name not in self._file.keys():  # noqa: SIM118
            raise KeyError(name)
        array: NDArray[Any] = self._file.get_tensor(name)
        return array

    def __iter__(self) -> Iterator[str]:
        yield from self._file.keys()

    def __len__(self) -> int:
        return len(self._file.keys())


class MediaStore:
    def __init__(self, store: Store, fingerprint: str) -> None:
        self._store = store
        self._name = _ARRAYS + fingerprint

    def prepare(self, medium: Medium, process: Callable[[MediaKind, Path], Arrays]) -> Arrays:
        """Slow, unless it was done for an earlier request that the store has held the medium since."""
        import numpy as np
        from safetensors.numpy import save

        with self._store.hold(medium.digest) as folder:
            if not (folder / self._name).exists():
                arrays = process(medium.kind, folder / medium.kind)
                data = save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
                self._store.add(medium.digest, {self._name: io.BytesIO(data)})
            return StoredArrays(folder / self._name)

    @contextmanager
    def hold(self, digest: str) -> Iterator[Path]:
        """Gives the file that has its arrays once it is prepared."""
        with self._store.hold(digest) as folder:
            yield folder / self._name

    def fetch(self, digest: str) -> Arrays:
        with self.hold(digest) as arrays:
            if not arrays.exists():
                raise Missing(f"the store has no arrays of {digest}")
            return StoredArrays(arrays)

    def arrays_bytes(self) -> int:
        """Of every medium, and for every model."""
        total_bytes = 0
        for folder in self._store.contents.iterdir():
            with suppress(FileNotFoundError):  # It has just been freed.
                total_bytes += sum(path.stat().st_size for path in folder.iterdir() if path.name.startswith(_ARRAYS))
        return total_bytes
