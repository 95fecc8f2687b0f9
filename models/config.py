"""config.json, read without transformers, whose import alone takes seconds."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from greenroom.models.errors import ModelError

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
SmallCount = Annotated[int, msgspec.Meta(gt=0, le=4096)]  # For what is looped over before any tensor can confirm it.
Positive = Annotated[float, msgspec.Meta(gt=0)]

T = TypeVar("T")


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """What every family's config has. A family extends it with the fields that it implements."""

    architectures: tuple[str, ...] | None = None
    quantization_config: dict[str, Any] | None = None


def read_config(folder: Path) -> bytes:
    try:
        return (folder / "config.json").read_bytes()
    except OSError as error:
        raise ModelError(f"can't read config.json in {folder}: {error.strerror}") from None


def parse_config(text: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"config.json is not valid: {error}") from None
