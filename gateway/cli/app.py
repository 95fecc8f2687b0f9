"""The commands, and the one place where a failure becomes a line and an exit code."""

import sys

import typer

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.journal import JournalError
from greenroom.gateway.cli import batch, bench, chaos, chat, live, replay, serve, trace
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.engine.errors import EngineError
from greenroom.models.errors import ModelError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_FOR_USERS = (serve.serve, chat.chat, batch.batch, bench.bench)
_FOR_DEBUGGING = (live.ps, live.swap, live.tap, live.inspect, replay.replay, trace.trace, chaos.chaos)
for command in (*_FOR_USERS, *_FOR_DEBUGGING):
    app.command()(command)


@app.callback()
def _about() -> None:
    """Serve language models with the same tokens under any load, and no stream lost."""


def main() -> None:
    try:
        app(prog_name="greenroom")
    except (CommandError, EngineError, JournalError, ModelError, StartError) as error:
        sys.exit(f"error: {error}")
