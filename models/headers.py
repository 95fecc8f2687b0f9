"""Where tensors lie in safetensors files. None of this needs torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from greenroom.messages.base import UNREADABLE
from greenroom.models.errors import ModelError

SINGLE_FILE = "model.safetensors"
AUTO_GPTQ_FILE = "gptq_model-*g.safetensors"
INDEX_FILE = "model.safetensors.index.json"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

Size = Annotated[int, msgspec.Meta(ge=0)]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


@dataclass(frozen=True)
class Entry:
    file: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset_bytes: int
    size_bytes: int

    def read_into(self, views_by_offset: dict[int, memoryview]) -> None:
        try:
            with self.file.open("rb") as file:
                for offset_bytes, view in views_by_offset.items():
                    file.seek(self.offset_bytes + offset_bytes)
                    if file.readinto(view) < len(view):
                        raise ModelError(f"{self.file} is cut off")
        except OSError as error:
            raise ModelError(f"can't read {self.file}: {error.strerror}") from None


def spellings(name: str) -> tuple[str, ...]:
    """`name` is as in a text model with a head. That may be within a multimodal model, or saved with no head."""
    root, _, rest = name.partition(".")
    if (flat := name.replace("vision_tower.vision_model.", "vision_tower.")) != name:  # As transformers 5 saves it.
        return name, rest, flat, flat.partition(".")[2]
    older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    own = name, f"{root}.language_model.{rest}", f"language_model.{name}", rest
    return own if older == name else (*own, *spellings(older))


def list_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        if len(named := list(folder.glob(AUTO_GPTQ_FILE))) == 1:
            return named
        raise ModelError(f"{folder} has no safetensors weights: neither {SINGLE_FILE} nor {INDEX_FILE}")
    try:
        index = msgspec.json.decode((folder / INDEX_FILE).read_bytes(), type=_Index)
    except UNREADABLE as error:
        raise ModelError(f"{folder / INDEX_FILE} is corrupt: {error}") from None
    return [folder / name for name in sorted(set(index.weight_map.values()))]


def read_header(path: Path) -> dict[str, Entry]:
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
        except UNREADABLE as error:
            raise ModelError(f"{path} is corrupt: {error}") from None

    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if not end == entry.data_offsets[0] <= entry.data_offsets[1]:
            raise ModelError(f"{path} is corrupt: {name} doesn't start where the tensor before it ends")
        start, end = entry.data_offsets
        tensors[name] = Entry(path, entry.dtype, entry.shape, data_start + start, end - start)
    if data_start + end > file_bytes:
        raise ModelError(f"{path} is cut off: it has {file_bytes:,} bytes of {data_start + end:,}")
    return tensors
