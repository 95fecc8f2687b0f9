"""The disk tier's folder. All of ours lies in one private folder within the operator's, since KV reveals prompts."""

import os
import stat
import tempfile
from pathlib import Path

from greenroom.actors.runtime.core import StartError

FORMAT_VERSION = 1


def home_in(folder: Path) -> Path:
    return folder / f"greenroom-kv-v{FORMAT_VERSION}"


def make_home(folder: Path) -> Path:
    home = home_in(folder)
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = home.lstat()
    # A checksum catches accidents. Whoever may write here could forge a page, and so change answers.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(f"{home.name} in it is a link, or belongs to another user")
    if found.st_mode & 0o077:
        home.chmod(0o700)
    return home


def prepare(folder: Path) -> None:
    """Refuses a folder that can't be used. One that is only full may have room later."""
    try:
        tempfile.TemporaryFile(dir=make_home(folder)).close()
    except OSError as error:
        raise StartError(f"can't keep the KV cache in {folder}: {error.strerror or error}") from None
