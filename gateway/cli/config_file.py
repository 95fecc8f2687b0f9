"""The TOML file of `greenroom serve --config`."""

import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import InvalidOption, for_one_model, read_options
from greenroom.messages.config import SERVER_WIDE, Options

VERSION = 1


def read_config(path: Path, flags: Mapping[str, Any]) -> list[Options]:
    """The options of each model. `flags` are those given on the command line, which override the file."""
    try:
        return _models(tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig")), flags)
    except OSError as error:
        raise CommandError(f"can't read --config {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise CommandError(f"{path} is not valid TOML: {error}") from error
    except CommandError as error:
        raise CommandError(f"{path}: {error}") from error


def _models(document: dict[str, Any], flags: Mapping[str, Any]) -> list[Options]:
    version = document.get("version")
    if type(version) is not int or version != VERSION:
        found = "it has no version" if version is None else f"its version is {version!r}"
        raise CommandError(f"{found}: this Greenroom reads files that begin with `version = {VERSION}`")
    for key in document.keys() & set(Options.__struct_fields__):
        raise CommandError(f"`{key}` must be under {'[server]' if key in SERVER_WIDE else '[defaults] or [[models]]'}")
    _require_known(document, ("version", "server", "defaults", "models"), "")
    server, defaults = (_table(document.get(name, {}), f"[{name}]") for name in ("server", "defaults"))
    for key in for_one_model(defaults):
        raise CommandError(f"[defaults]: `{key}` can only mean one model, so it belongs in that one's [[models]]")
    tables = document.get("models")
    if not (isinstance(tables, list) and tables):
        raise CommandError("it lists no model: give each a [[models]] table")
    models = []
    for number, table in enumerate(tables, 1):
        if not _table(table, place := f"[[models]] number {number}").get("model"):
            raise CommandError(f"{place}: `model` is missing")
        models.append(read_options({**server, **defaults, **table, **flags}))
    return models


def _table(table: Any, place: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise CommandError(f"{place} must be a table")
    _require_known(table, Options.__struct_fields__, f"{place}: ")
    for key in table:
        if key in SERVER_WIDE and place != "[server]":
            raise CommandError(f"{place}: `{key}` is the whole server's, so it belongs in [server]")
        if key not in SERVER_WIDE and place == "[server]":
            raise CommandError(f"{place}: `{key}` is a model's, so it belongs in [defaults] or [[models]]")
    try:
        read_options(table)
    except InvalidOption as error:
        raise CommandError(f"{place}: `{error.field}`: {error.problem}") from error
    return table


def _require_known(table: Mapping[str, Any], known: Collection[str], place: str) -> None:
    for key in table:
        if key not in known:
            hint = "".join(f": did you mean `{near}`?" for near in get_close_matches(key, known, 1))
            raise CommandError(f"{place}unknown key `{key}`{hint}")
