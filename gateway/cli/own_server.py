"""A server that `chat` or `batch` starts for itself, and the flags for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import typer

from greenroom.actors.runtime.supervisor.company import IMPLEMENTATIONS
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import flag_name, signature, to_options, with_flags
from greenroom.gateway.cli.printable import printable
from greenroom.gateway.cli.remote import Remote, key_from
from greenroom.gateway.engine.options import PRIVATE_OPTIONS
from greenroom.gateway.engine.private import PrivateServer
from greenroom.messages.cast import Actor


@contextmanager
def own_server(model: str, flags: Mapping[str, Any]) -> Iterator[Remote]:
    options = to_options({**_defaults(), "log_level": "warning", **_changed(flags), "model": model})
    typer.echo(f"Starting {printable(model)}", err=True)
    with closing(PrivateServer(options, IMPLEMENTATIONS[Actor.GATEWAY])) as server:
        yield Remote("http://localhost", key_from(None), server.socket_path)


def with_server_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags of `serve` that suit a server of the command's own."""
    return with_flags(command, PRIVATE_OPTIONS)


def refuse_server_flags(flags: Mapping[str, Any]) -> None:
    for name in _changed(flags):
        raise CommandError(f"{flag_name(name)} is for a server that this command starts, not a running one")


def _defaults() -> dict[str, Any]:
    return {name: parameter.default for name, parameter in signature().parameters.items()}


def _changed(flags: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _defaults()
    return {
        name: value for name, value in flags.items() if value not in (None, []) and str(value) != str(defaults[name])
    }
