"""How a LoRA adapter gets from the operator's files into the store, and under a name."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import msgspec

from greenroom.actors.runtime.names import file_name
from greenroom.actors.runtime.store import Files, Store, Table
from greenroom.messages.base import UNREADABLE
from greenroom.messages.config import Options
from greenroom.models.adapters.files import ADAPTER_FILES
from greenroom.models.errors import ModelError

MAX_ADAPTERS = 4096
MAX_NAME_CHARACTERS = 256


class NoAdapter(ModelError):
    """There is none at the path."""


class OutOfBounds(ModelError):
    """The path leads out of the folder that the operator allows."""


class Module(msgspec.Struct, forbid_unknown_fields=True):
    """A word of `--lora-modules`. The last two fields are vLLM's, and change nothing here."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def table_of(model: str) -> str:
    """The store's table of the adapters of the model with this name."""
    return f"adapters-{file_name(model)}"


def read_modules(words: Iterable[str]) -> list[Module]:
    return [_read_module(word) for word in words if word]


def check_name(name: str, table: Table, options: Options, models: Iterable[str], store: Store) -> None:
    """A request names only the adapter, so no other model of the server may have that name, or an adapter with it."""
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()) or "," in name:  # Metrics join them by commas.
        raise ModelError(f"a name must be 1 to {MAX_NAME_CHARACTERS} printable characters, with no comma")
    if name == options.name:
        raise ModelError("that is the name of the base model")
    for other in models:
        if other != options.name and (name == other or name in store.table(table_of(other))):
            raise ModelError(f"that name belongs to the model {other}")
    if name not in table and len(table) >= MAX_ADAPTERS:
        raise ModelError(f"a model has at most {MAX_ADAPTERS} adapters")


@contextmanager
def open_adapter(folder: Path, within: Path | None = None) -> Iterator[Files]:
    """With `within`, which must be a real path, nothing outside that folder is opened, wherever links lead."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(_open(folder / name, within)) for name in ADAPTER_FILES}


def _read_module(word: str) -> Module:
    if word.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(word, type=Module)
        except UNREADABLE as error:
            raise ModelError(f"--lora-modules {word}: {error}") from error
    else:
        name, _, path = word.partition("=")
        module = Module(name, path)
    if not module.path:
        raise ModelError(f'--lora-modules takes name=path or {{"name": ..., "path": ...}}, not {word}')
    return module


def _open(path: Path, within: Path | None) -> IO[bytes]:
    _check_bounds(os.path.realpath(path), within)  # First, so that no answer tells which outside files exist.
    try:
        handle = os.open(path, os.O_PATH)  # This only finds the file, so a pipe or a device can't make it wait.
    except OSError as error:
        unsafe = os.path.lexists(path.with_suffix(".bin"))
        hint = ", and adapter_model.bin is a pickle, which Greenroom never reads: save it as safetensors" * unsafe
        raise NoAdapter(f"can't find {path.name} ({error.strerror}){hint}") from error
    try:
        found = Path(f"/proc/self/fd/{handle}")
        _check_bounds(found.readlink(), within)  # A link may have changed since.
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise ModelError(f"{path.name} is not a regular file")
        return found.open("rb")
    except OSError as error:
        raise ModelError(f"can't read {path.name}: {error.strerror}") from error
    finally:
        os.close(handle)


def _check_bounds(path: str | Path, within: Path | None) -> None:
    if within and not Path(path).is_relative_to(within):
        raise OutOfBounds("its files are outside --lora-folder")
