"""The tensors in a folder's safetensors files.

They are read a piece at a time and never mapped. So loading needs little memory beyond the arena, and a file that
shrinks meanwhile is an error, not a SIGBUS.
"""

import math
import mmap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_digest

from greenroom.models.errors import ModelError
from greenroom.models.headers import Entry, list_files, read_header, spellings

STRETCH_BYTES = 1 << 20
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
CODE_DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_ALL_DTYPES = DTYPES | CODE_DTYPES


@dataclass(frozen=True)
class StoredTensor(Entry):
    # Where each piece that was read starts, and its checksum. That costs little while the piece is in the CPU's cache.
    _seen: set[tuple[int, bytes]] = field(default_factory=set, compare=False, repr=False)

    @property
    def torch_dtype(self) -> torch.dtype:
        return _ALL_DTYPES[self.dtype]

    @property
    def element_bytes(self) -> int:
        return self.torch_dtype.itemsize

    def read(self, first_element: int, elements: int, buffer: mmap.mmap | memoryview | None = None) -> Tensor:
        size_bytes = elements * self.element_bytes
        view = memoryview(bytearray(size_bytes) if buffer is None else buffer)[:size_bytes]
        self.read_into({first_element * self.element_bytes: view})
        (checksum := xxh3_128()).update(view)  # This form lets other threads run.
        self._seen.add((first_element, checksum.digest()))
        return torch.frombuffer(view, dtype=self.torch_dtype)

    def digest(self) -> bytes:
        """Of every byte that `read` has given."""
        return xxh3_128_digest(repr(sorted(self._seen)).encode())

    def equals(self, other: "StoredTensor") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return all(ours == theirs for ours, theirs in zip(self._stretches(), other._stretches(), strict=False))

    def _stretches(self) -> Iterator[bytearray]:
        for start in range(0, self.size_bytes, STRETCH_BYTES):
            stretch = bytearray(min(STRETCH_BYTES, self.size_bytes - start))
            self.read_into({start: memoryview(stretch)})
            yield stretch


class Shards:
    def __init__(self, folder: Path, subfolders: Collection[str] = ()) -> None:
        """The names of a subfolder's tensors start with its own."""
        self._folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        try:
            for prefix, home in {"": folder, **{f"{name}.": folder / name for name in subfolders}}.items():
                for file in list_files(home):
                    self._tensors |= {prefix + name: StoredTensor(**vars(x)) for name, x in read_header(file).items()}
        except OSError as error:
            raise ModelError(f"can't read {error.filename or folder}: {error.strerror}") from None

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.look_up(name) is not None

    @property
    def largest_bytes(self) -> int:
        return max(tensor.offset_bytes + tensor.size_bytes for tensor in self._tensors.values())

    @property
    def has_vision(self) -> bool:
        return any("vision" in name or "visual" in name for name in self._tensors)

    def get(self, name: str) -> StoredTensor:
        tensor = self.look_up(name)
        if tensor is None:
            raise ModelError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        return tensor

    def find(self, name: str, shape: tuple[int, ...], dtypes: Collection[str] = DTYPES) -> StoredTensor:
        tensor = self.get(name)
        if tensor.dtype not in dtypes:
            raise ModelError(f"{name} is stored as {tensor.dtype}; the supported types are {', '.join(dtypes)}")
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.size_bytes != math.prod(shape) * tensor.element_bytes:
            raise ModelError(f"{tensor.file} is corrupt: the size of {name} doesn't fit its shape")
        return tensor

    def look_up(self, name: str) -> StoredTensor | None:
        return next((self._tensors[spelling] for spelling in spellings(name) if spelling in self._tensors), None)
