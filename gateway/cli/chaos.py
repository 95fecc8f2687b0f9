"""`greenroom chaos`: watch streams outlive the actors that serve them."""

import asyncio
import itertools
import os
import random
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer

from greenroom.gateway.cli.connection import connect
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.launch import launch
from greenroom.gateway.cli.streams import StreamError, Transcript, open_session, read_stream
from greenroom.messages.cast import Actor
from greenroom.messages.control import ListProcesses, Processes, ProcessRow

_DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SUBJECTS = ("a lighthouse keeper", "the last train home", "a robot who gardens", "a map with a mistake in it")
VICTIMS = [actor for actor in Actor if actor is not Actor.GATEWAY]
_SIGNALS = (signal.SIGKILL,) * 4 + (signal.SIGSTOP, signal.SIGSEGV)


def chaos(
    model: Annotated[
        str | None, typer.Argument(help=f"The model to start a server for. Default: {_DEMO_MODEL}.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="Kill the actors of your server on this port, and start none.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Which model, if that server has several.")
    ] = None,
    kills: Annotated[int, typer.Option(min=1, help="How many signals to send.")] = 10,
    streams: Annotated[int, typer.Option(min=1, max=256, help="How many streams to keep open.")] = 4,
    seed: Annotated[int | None, typer.Option(help="Repeats a run's choice of actors and signals.")] = None,
) -> None:
    """Stream answers while actors are killed, and check that each is the same as in a calm run."""
    if model and port is not None:
        raise CommandError("give a MODEL to start a server for, or the --port of a running one, and not both")
    seed = random.randrange(1 << 32) if seed is None else seed
    with _server(model, port) as port:
        with connect(port) as server:
            found = server.ask(ListProcesses(), Processes)
        if found.placed:
            raise CommandError("chaos can't signal replicas on Ray: try it on a server with no --ray-address")
        names = [listing.name for listing in found.bill.listings if listing.task in ("generate", None)]
        if not names:
            raise CommandError("this needs a model that generates text")
        if name not in names and (name or len(names) > 1):
            raise CommandError(f"give --model with one of {', '.join(names)}")
        try:
            asyncio.run(_show(found.url, port, name or names[0], kills, streams, seed))
        except StreamError as error:
            raise CommandError(f"a stream was lost, with --seed {seed}: {error}") from error


def signal_actor(port: int, actor: Actor, number: int, model: str | None = None, turn: int = 0) -> ProcessRow | None:
    """Returns the process that was signalled, or None if the actor is between incarnations. Ranks take turns."""
    with connect(port) as server:
        rows = server.ask(ListProcesses(), Processes).rows
    rows = tuple(row for row in rows if row.actor == actor and row.model in (None, model))
    if ranks := [row for row in rows if row.replica == rows[0].replica]:
        with suppress(ProcessLookupError):
            os.kill((row := ranks[turn % len(ranks)]).pid, number)
            return row
    return None


@contextmanager
def _server(model: str | None, port: int | None) -> Iterator[int]:
    if port is not None:
        yield port
        return
    print(f"Starting a server for {model or _DEMO_MODEL}", flush=True)
    with launch(model or _DEMO_MODEL) as server:
        yield server.port


async def _show(url: str, port: int, model: str, kills: int, streams: int, seed: int) -> None:
    async with open_session(url) as http:
        bodies = [{"model": model, **_body(index)} for index in range(streams)]
        print(f"A calm run of {streams} streams, to compare with.", flush=True)
        calm = await asyncio.gather(*(read_stream(http, body) for body in bodies))
        print(f"The same again, with {kills} signals (--seed {seed}). The first stream:", flush=True)
        advanced = asyncio.Event()
        killer = asyncio.create_task(_kill(port, model, kills, random.Random(seed), advanced))

        def show(text: str) -> None:
            print("".join(c if c.isprintable() else " " for c in text), end="", flush=True)
            advanced.set()

        stormy: list[Transcript] = []
        while not killer.done():
            print()
            others = (read_stream(http, body) for body in bodies[1:])
            stormy += await asyncio.gather(read_stream(http, bodies[0], show), *others)
            print()
        await killer
    if changed := sum(got != expected for got, expected in zip(stormy, itertools.cycle(calm))):
        raise CommandError(f"{changed} of {len(stormy)} streams differ from the calm run, with --seed {seed}")
    pause_s = max(transcript.longest_pause_s for transcript in stormy)
    print(f"\n{kills} signals, {len(stormy)} streams: text, logprobs and token counts are identical to the calm run.")
    print(f"The longest pause was {pause_s:.2f} s.")


async def _kill(port: int, model: str, kills: int, rng: random.Random, advanced: asyncio.Event) -> None:
    turns: Counter[Actor] = Counter()
    while kills:
        for _ in range(rng.randint(5, 20)):
            advanced.clear()
            await advanced.wait()
        actor, number = rng.choice(VICTIMS), rng.choice(_SIGNALS)
        if row := signal_actor(port, actor, number, model, turns[actor]):
            turns[actor] += 1
            kills -= 1
            note = f"[{number.name} {actor}{'' if row.rank is None else f' {row.rank}'}]"
            print(typer.style(note, fg="red") if sys.stdout.isatty() else note, end="", flush=True)


def _body(index: int) -> dict[str, Any]:
    prompt = f"This is a story about {_SUBJECTS[index % len(_SUBJECTS)]}. It begins"
    return {"prompt": prompt, "max_tokens": 96, "temperature": 0.7, "seed": index, "logprobs": 2, "ignore_eos": True}
