"""The tensors in a folder's safetensors files.

They are read a piece at a time and never mapped. So loading needs little memory beyond the arena, and a file that
shrinks meanwhile is an error, not a SIGBUS.
"""

import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from greenroom.models.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
LENGTH_BYTES = 8
STRETCH_BYTES = 1 << 20
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

Size = Annotated[int, msgspec.Meta(ge=0)]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset_bytes: int
    size_bytes: int

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].itemsize

    def read(self, first_element: int, elements: int, buffer: mmap.mmap) -> Tensor:
        view = memoryview(buffer)[: elements * self.element_bytes]
        self._read({first_element * self.element_bytes: view})
        return torch.frombuffer(view, dtype=DTYPES[self.dtype])

    def read_samples(self, count: int, sample_bytes: int) -> bytes:
        """Evenly spaced stretches from the first byte to the last, or all of a small tensor."""
        if self.size_bytes <= count * sample_bytes:
            views = {0: memoryview(bytearray(self.size_bytes))}
        else:
            starts = (i * (self.size_bytes - sample_bytes) // (count - 1) for i in range(count))
            views = {start: memoryview(bytearray(sample_bytes)) for start in starts}
        self._read(views)
        return b"".join(views.values())

    def equals(self, other: "StoredTensor") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return all(ours == theirs for ours, theirs in zip(self._stretches(), other._stretches(), strict=False))

    def _stretches(self) -> Iterator[bytearray]:
        for start in range(0, self.size_bytes, STRETCH_BYTES):
            stretch = bytearray(min(STRETCH_BYTES, self.size_bytes - start))
            self._read({start: memoryview(stretch)})
            yield stretch

    def _read(self, views_by_offset: dict[int, memoryview]) -> None:
        try:
            with self.file.open("rb") as file:
                for offset_bytes, view in views_by_offset.items():
                    file.seek(self.offset_bytes + offset_bytes)
                    if file.readinto(view) < len(view):
                        raise ModelError(f"{self.file} is cut off")
        except OSError as error:
            raise ModelError(f"can't read {self.file}: {error.strerror}") from None


class Shards:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        try:
            for file in _list_files(folder):
                self._tensors |= _read_header(file)
        except OSError as error:
            raise ModelError(f"can't read {error.filename or folder}: {error.strerror}") from None

    def __contains__(self, name: str) -> bool:
        return self.look_up(name) is not None

    @property
    def largest_bytes(self) -> int:
        return max(tensor.offset_bytes + tensor.size_bytes for tensor in self._tensors.values())

    def find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self.look_up(name)
        if tensor is None:
            raise ModelError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in DTYPES:
            raise ModelError(f"{name} is stored as {tensor.dtype}; the supported types are {', '.join(DTYPES)}")
        if tensor.size_bytes != math.prod(shape) * DTYPES[tensor.dtype].itemsize:
            raise ModelError(f"{tensor.file} is corrupt: the size of {name} doesn't fit its shape")
        return tensor

    def look_up(self, name: str) -> StoredTensor | None:
        """`name` is as in a text model with a head. That may be within a multimodal model, or saved with no head."""
        root, _, rest = name.partition(".")
        spellings = name, f"{root}.language_model.{rest}", f"language_model.{name}", rest
        return next((self._tensors[spelling] for spelling in spellings if spelling in self._tensors), None)


def _list_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise ModelError(f"{folder} has no safetensors weights: neither {SINGLE_FILE} nor {INDEX_FILE}")
    try:
        index = msgspec.json.decode((folder / INDEX_FILE).read_bytes(), type=_Index)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{folder / INDEX_FILE} is corrupt: {error}") from None
    return [folder / name for name in sorted(set(index.weight_map.values()))]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise ModelError(f"{path} is corrupt, or not a safetensors file")
        data_start = LENGTH_BYTES + header_bytes
        if data_start > file_bytes:
            raise ModelError(f"{path} is cut off within its header")
        try:
            header = msgspec.json.decode(file.read(header_bytes), type=dict[str, object])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _HeaderEntry])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ModelError(f"{path} is corrupt: {error}") from None

    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if not end == entry.data_offsets[0] <= entry.data_offsets[1]:
            raise ModelError(f"{path} is corrupt: {name} doesn't start where the tensor before it ends")
        start, end = entry.data_offsets
        tensors[name] = StoredTensor(path, entry.dtype, entry.shape, data_start + start, end - start)
    if data_start + end > file_bytes:
        raise ModelError(f"{path} is cut off: it has {file_bytes:,} bytes of {data_start + end:,}")
    return tensors
