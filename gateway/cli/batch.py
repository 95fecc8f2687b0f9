"""`greenroom batch`."""

import asyncio
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from greenroom.actors.runtime.adapters import read_modules
from greenroom.gateway.batch.job import Job, rejection
from greenroom.gateway.batch.results import open_results
from greenroom.gateway.batch.source import Survey, open_source
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import spread
from greenroom.gateway.cli.own_server import own_server, refuse_server_flags, with_server_flags
from greenroom.gateway.cli.printable import printable
from greenroom.gateway.cli.remote import ApiKey, Port, Remote, Url
from greenroom.gateway.engine.progress import progress_bar


@with_server_flags
def batch(
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="A request on each line.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Resumed if it exists.")],
    model: Annotated[
        str | None,
        typer.Option(help="Answers every line that names none of --lora-modules. Default: the file's first."),
    ] = None,
    url: Url = None,
    port: Port = None,
    api_key: ApiKey = None,
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="Requests in flight at once.")] = 128,
    **flags: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format, on a server of its own or at --url."""
    remote = None if url is None and port is None else Remote.running(url, port, api_key)
    if remote:
        refuse_server_flags(flags)
    adapters = [module.name for module in read_modules(spread(flags["lora_modules"] or ()))]
    with ExitStack() as stack:
        source = stack.enter_context(open_source(requests))
        survey = source.survey(adapters)
        results = stack.enter_context(open_results(output, requests, model))
        lines = results.resume(source)
        if results.rows:
            _say(f"{output} already has {results.rows} of {survey.lines} rows.")
        for line in lines:  # A server is started only once there is a line for it.
            if line.problem:
                results.add(line, *rejection(line))
                continue
            if model and survey.model and (survey.names_several or survey.model != model):
                _say(f"{model} answers every line, though the file names other models.")
            remote = remote or stack.enter_context(own_server(model or _named_model(survey), flags))
            asyncio.run(remote.models())
            with progress_bar(survey.lines, "request", done=results.rows) as bar:
                asyncio.run(Job(remote, model, adapters, concurrency, bar.update).run(chain([line], lines), results))
    _say(f"{output} has {results.rows} rows: {results.rows - results.errors} answered, {results.errors} with an error.")


def _named_model(survey: Survey) -> str:
    if survey.model is None:
        raise CommandError("no line names a model: give one with --model, or a running server with --url")
    return survey.model


def _say(text: str) -> None:
    typer.echo(printable(text), err=True)
