"""Filling the store with the adapters that the server starts with."""

import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from greenroom.actors.runtime.adapters import Module, check_name, open_adapter, read_modules, table_of
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.store import Label
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.messages.config import Options
from greenroom.models.errors import ModelError
from greenroom.models.hub import find_adapter

_MAX_MODULES_BYTES = 100_000  # The options reach each actor in one packet, beside the plan.


def with_real_lora_folder(options: Options) -> Options:
    if options.lora_folder is None:
        return options
    folder = Path(options.lora_folder).expanduser()
    if not (options.lora_folder and folder.is_dir()):  # An unset shell variable must not allow the working folder.
        raise StartError(f"--lora-folder {options.lora_folder!r} is not a folder")
    return replace(options, lora_folder=str(folder.resolve()))


def find_adapters(options: Options) -> list[tuple[Module, Path]]:
    """Downloads those that are on the hub."""
    if len(msgspec.msgpack.encode(options.lora_modules)) > _MAX_MODULES_BYTES:
        raise StartError(f"--lora-modules is over {_MAX_MODULES_BYTES} bytes: load the rest through --lora-folder")
    return [(module, find_adapter(module.path)) for module in read_modules(options.lora_modules)]


def stock(keeper: Keeper, found: list[tuple[Module, Path]], options: Options, models: Sequence[str]) -> None:
    """Whether they fit is for the loader to say, which knows the model."""
    with keeper.store.editing(table_of(options.name)) as table:
        for module, folder in found:
            try:
                if module.name in table:
                    raise ModelError("--lora-modules has that name twice")
                check_name(module.name, table, options, models, keeper.store)
                with open_adapter(folder) as files:
                    table[module.name] = Label(keeper.put(files), module.path, int(time.time()))
            except (ModelError, OSError) as error:
                raise StartError(f"can't load the adapter {module.name!r} from {module.path}: {error}") from error
