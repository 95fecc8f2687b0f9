"""`greenroom bench`."""

import asyncio
import math
import os
import random
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from greenroom import __version__
from greenroom.gateway.bench.client import Client
from greenroom.gateway.bench.report import HEADER, Report
from greenroom.gateway.bench.workloads import SHAPES, Bench
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.printable import printable
from greenroom.gateway.cli.remote import ApiKey, Port, Remote, Url

_PICTURES = (".png", ".svg", ".pdf")


def bench(
    url: Url = None,
    port: Port = None,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="The name to ask for. Default: the server's first.")] = None,
    only: Annotated[str, typer.Option(help="The workloads to run, with commas between.")] = ",".join(SHAPES),
    scale: Annotated[float, typer.Option(min=0.001, max=16, help="Multiplies every count and length.")] = 1.0,
    rates: Annotated[
        str, typer.Option(help="Requests a second for poisson, with commas between. Default: up to past capacity.")
    ] = "",
    seed: Annotated[int | None, typer.Option(help="Repeats a run's prompts, which a server may have cached.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds of silence after which a request fails.")] = 900,
    json: Annotated[Path | None, typer.Option(help="A file for the figures.")] = None,
    plot: Annotated[Path | None, typer.Option(help=f"A file for a picture: {', '.join(_PICTURES)}.")] = None,
) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server."""
    names, rates_per_s = _workloads(only), _rates(rates)
    _check_outputs(json, plot)
    remote = Remote.running(url, port, api_key)
    report = Report(
        greenroom_version=__version__,
        url=remote.url,
        model=asyncio.run(remote.choose_model(model)),
        seed=random.getrandbits(32) if seed is None else seed,
        scale=scale,
        prompts="token_ids",
        ignore_eos=True,
        results=[],
    )
    try:
        asyncio.run(_fill(report, remote, names, rates_per_s, timeout))
    finally:  # An interrupted run keeps the workloads that it finished.
        if report.results:
            _save(report, json, plot)
    if failed := sum(result.failed for result in report.results):
        raise CommandError(f"{failed} of {sum(result.requests for result in report.results)} requests failed")


async def _fill(
    report: Report, remote: Remote, names: Sequence[str], rates_per_s: Sequence[float], timeout_s: float
) -> None:
    print(printable(f"{report.model} at {report.url}, seed {report.seed}, scale {report.scale:g}"), flush=True)
    async with remote.session(timeout_s) as http:
        client = Client(remote, http, report.model, random.Random(report.seed))
        await client.negotiate(chat_only=set(names) == {"chat"})
        report.prompts, report.ignore_eos = "token_ids" if client.token_ids else "text", client.ignore_eos
        if not client.token_ids:
            print("The server refused token ids, so the prompts are words.")
        if not client.ignore_eos:
            print("The server refused ignore_eos, so answers may end early.")
        print(HEADER, flush=True)
        async for result in Bench(client, report.scale, rates_per_s).run(names):
            report.results.append(result)
            print(*result.rows(), sep="\n", flush=True)


def _workloads(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names or set(names) - SHAPES.keys():
        raise CommandError(f"--only takes some of {', '.join(SHAPES)}, not {text!r}")
    return names


def _rates(text: str) -> list[float]:
    try:
        rates_per_s = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        rates_per_s = [math.nan]
    if not all(0 < rate < math.inf for rate in rates_per_s):
        raise CommandError(f"--rates takes numbers above zero, such as 0.5,1,2, not {text!r}")
    return rates_per_s


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Before the run, which takes minutes."""
    for path in filter(None, (json, plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise CommandError(f"can't write to {path}")
    if plot and plot.suffix.lower() not in _PICTURES:
        raise CommandError(f"--plot must end in one of {', '.join(_PICTURES)}")
    if plot and not find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib: in Greenroom's clone, pip install '.[bench]'")


def _save(report: Report, json: Path | None, plot: Path | None) -> None:
    try:
        if json:
            json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if plot:
            from greenroom.gateway.bench.plot import plot as draw

            draw(report, plot)
    except OSError as error:
        raise CommandError(f"can't save the report: {error}") from error
