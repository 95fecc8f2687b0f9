"""What the supervisor makes of a model's options before it starts a process: real folders, and fetched files."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.runtime import disk_folder
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.names import file_name
from greenroom.messages.config import Options
from greenroom.models.generation import read_chat_template
from greenroom.models.hub import find_model


def with_own_folders(options: Options, *, alone: bool) -> Options:
    if options.record:
        journal = _journal_folder(options.record)
        journal = journal if alone else _journal_folder(str(journal / file_name(options.name)))
        options = replace(options, record=str(journal))
    if options.kv_disk_folder:
        disk_folder.prepare(kv_folder := Path(options.kv_disk_folder).expanduser().absolute())
        options = replace(options, kv_disk_folder=str(kv_folder))
    return with_its_template(options)


def with_its_template(options: Options) -> Options:
    """With the text of --chat-template in place of its file's name."""
    if options.chat_template is None:
        return options
    return replace(options, chat_template=read_chat_template(options.chat_template))


def find_checkpoints(options: Options) -> tuple[Options, Path]:
    """Downloads even a lazy model, so that a wrong name shows now and no request waits for the network."""
    find = partial(find_model, weights=options.load_format != "dummy", code=options.trust_remote_code)
    folder = find(options.model, options.revision)
    if (drafting := options.speculative_config) and drafting.model:
        drafting = replace(drafting, model=str(find(drafting.model, drafting.revision)))
    return replace(options, speculative_config=drafting), folder


def _journal_folder(name: str) -> Path:
    folder = Path(name).expanduser().resolve()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(folder.iterdir()):  # A folder with other things in it keeps its mode; the files are private.
            with suppress(PermissionError):
                folder.chmod(0o700)
    except OSError as error:
        raise StartError(f"can't record to {name}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise StartError(f"can't record to {name}: it isn't writable")
    return folder
