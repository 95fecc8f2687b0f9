"""A server that `chat` or `batch` starts for itself, and the flags for it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import typer

from greenroom.actors.runtime.supervisor.company import IMPLEMENTATIONS
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import signature, to_options
from greenroom.gateway.cli.printable import printable
from greenroom.gateway.cli.remote import Remote, key_from
from greenroom.gateway.engine.options import PRIVATE_OPTIONS
from greenroom.gateway.engine.private import PrivateServer
from greenroom.messages.cast import Actor

Command = TypeVar("Command", bound=Callable[..., None])


@contextmanager
def own_server(model: str, flags: Mapping[str, Any]) -> Iterator[Remote]:
    options = to_options({**_defaults(), "log_level": "warning", **_changed(flags), "model": model})
    typer.echo(f"Starting {printable(model)}", err=True)
    with closing(PrivateServer(options, IMPLEMENTATIONS[Actor.GATEWAY])) as server:
        yield Remote("http://localhost", key_from(None), server.socket_path)


def with_server_flags(command: Command) -> Command:
    """Adds the flags of `serve` that suit a server of the command's own. They arrive as its `**flags`."""
    own = [one for one in inspect.signature(command).parameters.values() if one.kind is not one.VAR_KEYWORD]
    served = [one for one in signature().parameters.values() if one.name in PRIVATE_OPTIONS]
    command.__signature__ = inspect.Signature([*own, *served])  # type: ignore[attr-defined]
    return command


def refuse_server_flags(flags: Mapping[str, Any]) -> None:
    for name in _changed(flags):
        raise CommandError(f"--{name.replace('_', '-')} is for a server that this command starts, not a running one")


def _defaults() -> dict[str, Any]:
    return {name: parameter.default for name, parameter in signature().parameters.items()}


def _changed(flags: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _defaults()
    return {
        name: value for name, value in flags.items() if value not in (None, []) and str(value) != str(defaults[name])
    }
