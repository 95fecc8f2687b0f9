"""The commands that look into, or change, a running server."""

import os
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
import zmq

from greenroom.gateway.cli.connection import connect
from greenroom.gateway.cli.documents import about, one_line, to_json, unpack
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.parameters import Full, Model, Port, Replica, RequestId
from greenroom.messages.cast import Actor
from greenroom.messages.config import MAX_PLACED_REPLICAS
from greenroom.messages.control import Done, Inspect, Roll, Scale, Swap, Tap

_INSPECT_TIMEOUT_MS = 60_000  # An executor answers between steps.


def swap(
    actor: Actor,
    implementation: Annotated[
        str | None, typer.Argument(help="A class, as package.module:Name. Default: the present one, imported afresh.")
    ] = None,
    model: Model = None,
    replica: Replica = None,
    port: Port = 8000,
) -> None:
    """Replace a live actor with the code that is installed now, or with another implementation."""
    folders = [".", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    search_path = tuple(str(Path(folder).resolve()) for folder in folders)
    with connect(port) as server:
        print(server.ask(Swap(actor, implementation, search_path, model, replica), Done, timeout_s=None).note)


def scale(
    replicas: Annotated[int, typer.Argument(metavar="N", min=1, max=MAX_PLACED_REPLICAS)],
    model: Model = None,
    port: Port = 8000,
) -> None:
    """Start or drain replicas of a model until it has N."""
    with connect(port) as server:
        print(server.ask(Scale(replicas, model), Done, timeout_s=None).note)


def roll(model: Model = None, port: Port = 8000) -> None:
    """Replace each replica of a model in turn with one that runs the code that is installed now."""
    with connect(port) as server:
        print(server.ask(Roll(model), Done, timeout_s=None).note)


def tap(
    actor: Annotated[Actor | None, typer.Argument(help="Only what this actor sends or receives.")] = None,
    request: RequestId = None,
    full: Full = False,
    model: Model = None,
    replica: Replica = None,
    port: Port = 8000,
) -> None:
    """Print the messages between the actors as they are sent."""
    with connect(port) as server, server.mailbox() as (address, inbox):
        server.ask(Tap(address, model, replica), Done)
        typer.echo("Listening. Ctrl-C ends it.", err=True)
        poller = zmq.Poller()
        poller.register(inbox, zmq.POLLIN)
        poller.register(server.link.socket, zmq.POLLIN)  # Readable only once the server has gone.
        while inbox in dict(poller.poll()):
            tapped = unpack(inbox.recv())
            message = about(tapped["message"], request) if request else tapped["message"]
            if message and actor in (None, tapped["sender"], tapped["receiver"]):
                clock = datetime.fromtimestamp(tapped["time_ns"] / 1e9).strftime("%H:%M:%S.%f")
                label = [f"[{tapped['model']}]"] if tapped.get("model") and model is None else []
                label += [f"[replica {tapped['replica']}]"] if "replica" in tapped and replica is None else []
                way = tapped["sender"], "->", tapped["receiver"]
                print(clock, *label, *way, one_line(message, full=full), flush=True)


def inspect(actor: Actor, model: Model = None, replica: Replica = None, port: Port = 8000) -> None:
    """Print all that an actor remembers, as JSON."""
    with connect(port) as server, server.mailbox() as (address, inbox):
        server.ask(Inspect(actor, address, model, replica), Done)
        if not inbox.poll(_INSPECT_TIMEOUT_MS):
            raise CommandError(f"the {actor} did not answer")
        snapshot = unpack(inbox.recv())
    print(to_json({"actor": actor, **{name: snapshot[name] for name in ("epoch", "roster", "state")}}, indent=2))
