"""A processor's settings, from the checkpoint's files."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from greenroom.messages.base import UNREADABLE
from greenroom.models.errors import ModelError

T = TypeVar("T")

_JOINT_FILE = "processor_config.json"
_OWN_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}


def read_settings(folder: Path, kind: type[T], part: str = "image_processor") -> T:
    """Newer checkpoints keep each part within one file. What is missing or null takes its default."""
    options = _read(folder / _JOINT_FILE).get(part) or _read(folder / _OWN_FILES[part])
    options = options or _read(folder / _OWN_FILES["image_processor"])  # The oldest have that one for video too.
    try:
        return msgspec.convert({name: x for name, x in options.items() if x is not None}, kind)
    except (msgspec.ValidationError, AttributeError) as error:
        raise ModelError(f"the {part.replace('_', ' ')}'s config in {folder} is not valid: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any]) if path.exists() else {}
    except (OSError, ValueError, *UNREADABLE) as error:
        raise ModelError(f"can't read {path}: {error}") from None
