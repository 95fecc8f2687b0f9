"""The commands, and the one place where a failure becomes a line and an exit code."""

import sys
from importlib import import_module

import typer

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.imports import import_structlog_alone
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.vllm_words import in_our_words
from greenroom.gateway.engine.errors import EngineError
from greenroom.models.errors import ModelError

# Each command's module. Only the one that is asked for is imported, so `serve` doesn't wait for an HTTP client.
_MODULES = {
    "serve": "serve",
    "doctor": "doctor",
    "chat": "chat",
    "batch": "batch",
    "bench": "bench",
    "ps": "ps",
    "swap": "live",
    "scale": "live",
    "roll": "live",
    "tap": "live",
    "inspect": "live",
    "replay": "replay",
    "trace": "trace",
    "chaos": "chaos",
}


def main() -> None:
    import_structlog_alone()
    from greenroom.actors.runtime.journal import JournalError
    from greenroom.actors.runtime.logs import exit_with

    try:
        commands(*sys.argv[1:2])(in_our_words(sys.argv[1:]), prog_name="greenroom")
    except (CommandError, EngineError, JournalError, ModelError, StartError) as error:
        exit_with(error)


def commands(wanted: str = "") -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_about)
    for name in [wanted] if wanted in _MODULES else _MODULES:
        app.command()(getattr(import_module(f"greenroom.gateway.cli.{_MODULES[name]}"), name))
    return app


def _about() -> None:
    """Serve language models with the same tokens under any load, and no stream lost."""
