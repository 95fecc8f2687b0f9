"""A hub model with the headers of its weights and holes for the rest: enough to size it, with no long download."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from greenroom.models.errors import ModelError
from greenroom.models.headers import INDEX_FILE, LENGTH_BYTES, list_files
from greenroom.models.hub import WEIGHT_FILES, find_model

_MOST_INDEX_BYTES = 8 << 20  # A million inputs.


class Hollow(NamedTuple):
    folder: Path
    missing_bytes: int = 0  # What serving it would download.


def find_hollow(model: str, revision: str | None, scratch: Path, *, code: bool = False) -> Hollow:
    """A model whose weights are at hand is used as it is. Any other is laid out in `scratch`, which must be empty."""
    snapshot = find_model(model, revision, weights=False, code=code)
    if Path(model).expanduser().is_dir() or _has_weights(snapshot):
        return Hollow(snapshot)
    for file in filter(Path.is_file, snapshot.rglob("*")):
        _place(scratch, file.relative_to(snapshot)).symlink_to(file)
    try:
        return Hollow(scratch, _add_headers(model, snapshot.name, scratch))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"can't read the headers of {model}'s weights from the hub: {cause}") from error


def _has_weights(snapshot: Path) -> bool:
    try:
        return all(file.exists() for file in list_files(snapshot))
    except ModelError:
        return False


def _add_headers(model: str, commit: str, folder: Path) -> int:
    from huggingface_hub import HfApi

    hub, total_bytes = HfApi(), 0
    for name in hub.list_repo_files(model, revision=commit):
        if not any(fnmatchcase(name, pattern) for pattern in WEIGHT_FILES) or (folder / name).exists():
            continue
        if name == INDEX_FILE:
            (folder / name).symlink_to(str(hub.hf_hub_download(model, name, revision=commit)))
            continue
        tensors = hub.parse_safetensors_file_metadata(model, name, revision=commit).tensors
        header = {
            key: {"dtype": x.dtype, "shape": x.shape, "data_offsets": x.data_offsets} for key, x in tensors.items()
        }
        total_bytes += write_hollow(_place(folder, Path(name)), header)
    return total_bytes


def write_hollow(path: Path, header: Mapping[str, Any]) -> int:
    """Returns the file's size. A g_idx is read while sizing, so it is filled with -1, which is no reordering."""
    text, places = json.dumps(header).encode(), {name: entry["data_offsets"] for name, entry in header.items()}
    with path.open("xb") as file:
        data_start = file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for start, stop in (place for name, place in places.items() if name.endswith("g_idx")):
            file.seek(data_start + start)
            file.write(b"\xff" * min(stop - start, _MOST_INDEX_BYTES))
        return file.truncate(data_start + max((stop for _, stop in places.values()), default=0))


def _place(folder: Path, name: Path) -> Path:
    if ".." in name.parts:
        raise ModelError(f"the file {name} lies outside the model")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name
