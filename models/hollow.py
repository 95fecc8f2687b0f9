"""A hub model with the headers of its weights and holes for the rest: enough to size it, with no long download."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from greenroom.models.errors import ModelError
from greenroom.models.headers import INDEX_FILE, LENGTH_BYTES, list_files
from greenroom.models.hub import WEIGHT_FILES, find_model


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
        entries = {
            key: {"dtype": x.dtype, "shape": x.shape, "data_offsets": x.data_offsets} for key, x in tensors.items()
        }
        header = json.dumps(entries).encode()
        with _place(folder, Path(name)).open("xb") as file:
            file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
            total_bytes += file.truncate(file.tell() + max((x.data_offsets[1] for x in tensors.values()), default=0))
    return total_bytes


def _place(folder: Path, name: Path) -> Path:
    if ".." in name.parts:
        raise ModelError(f"the file {name} lies outside the model")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name
