"""`greenroom trace`."""

import heapq
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from greenroom.actors.runtime.journal import read_records, segments
from greenroom.gateway.cli.documents import about, one_line, request_ids, to_json, unpack
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.journals import journal_of
from greenroom.gateway.cli.parameters import Folder, Full, Model, Replica, RequestId
from greenroom.messages.cast import Actor

_NOTHING_SENT: Any = {"time_ns": None, "sends": []}


class Turn(NamedTuple):
    start_ns: int
    end_ns: int | None  # None if the actor died in this turn.
    actor: Actor
    epoch: int
    received: list[dict[str, Any]]
    sent: list[tuple[str, dict[str, Any], int]]


def trace(
    folder: Folder,
    request: RequestId = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: DIR/trace.json.")] = None,
    full: Full = False,
    model: Model = None,
    replica: Replica = None,
) -> None:
    """Write a journal as a timeline that Perfetto opens, or print one request's way through the actors."""
    folder = journal_of(folder, model, replica)
    files = [_turns(actor, path) for actor in Actor for path in segments(folder, actor)]
    if not files:
        raise CommandError(f"there is no journal in {folder}")
    turns = heapq.merge(*files, key=lambda turn: turn.start_ns)
    if request:
        _print_way(turns, request, full=full)
        return
    output = output or folder / "trace.json"
    try:
        with open(output, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
            for index, event in enumerate(_events(turns)):
                file.write((",\n" if index else "") + to_json(event))
            file.write("\n]}\n")
    except OSError as error:
        raise CommandError(f"can't write {output}: {error.strerror}") from error
    print(f"Wrote {output}. Open it at https://ui.perfetto.dev")


def _turns(actor: Actor, path: Path) -> Iterator[Turn]:
    records = map(unpack, read_records(path))
    if header := next(records, None):
        epoch = header["snapshot"]["epoch"]
        for received in records:
            sent = next(records, _NOTHING_SENT)
            epoch = next((message["epoch"] for message in received["messages"] if message["type"] == "Cue"), epoch)
            yield Turn(received["time_ns"], sent["time_ns"], actor, epoch, received["messages"], sent["sends"])


def _print_way(turns: Iterable[Turn], request_id: str, *, full: bool) -> None:
    lines = []
    for turn in turns:
        who = f"{turn.actor}#{turn.epoch}"
        if turn.end_ns is None and any(about(message, request_id) for message in turn.received):
            lines.append((turn.start_ns, f"{who} ended while working on it"))
        for to, message, _ in turn.sent:
            if turn.end_ns and (own := about(message, request_id)):
                lines.append((turn.end_ns, f"{who} -> {to} {one_line(own, full=full)}"))
    if not lines:
        raise CommandError(f"the journal has nothing about request {request_id}")
    lines.sort(key=lambda line: line[0])
    for time_ns, text in lines:
        print(f"{(time_ns - lines[0][0]) / 1e6:10.3f} ms  {text}")


def _events(turns: Iterable[Turn]) -> Iterator[dict[str, Any]]:
    """Chrome's trace event format: a process for each actor, a thread for each epoch, and a span for each request."""
    named: set[tuple[Actor, int]] = set()
    origin_ns = 0
    spans: dict[str, int] = {}  # The requests that are open, each with its gateway's thread.
    last_places: dict[int, dict[str, Any]] = {}
    for turn in turns:
        origin_ns = origin_ns or turn.start_ns
        pid = list(Actor).index(turn.actor) + 1
        thread = pid * 1_000_000 + turn.epoch
        place = {"pid": pid, "tid": thread, "ts": (turn.start_ns - origin_ns) / 1000}
        if (turn.actor, turn.epoch) not in named:
            named.add((turn.actor, turn.epoch))
            yield {**place, "ph": "M", "name": "process_name", "args": {"name": turn.actor}}
            yield {**place, "ph": "M", "name": "thread_name", "args": {"name": f"epoch {turn.epoch}"}}
        name = "+".join(dict.fromkeys(message["type"] for message in turn.received))
        sent = sorted({f"{message['type']} to {to}" for to, message, _ in turn.sent})
        details = {"requests": list(dict.fromkeys(request_ids(turn.received))), "sent": sent}
        if turn.end_ns is None:
            yield {**place, "ph": "i", "name": f"ended in {name}", "args": details}
        else:
            yield {**place, "ph": "X", "name": name, "dur": (turn.end_ns - turn.start_ns) / 1000, "args": details}
        last_places[thread] = place
        for phase, request_id in _request_edges(turn) if turn.actor is Actor.GATEWAY else ():
            if phase == "b":
                spans[request_id] = thread
            if phase == "b" or spans.pop(request_id, None) is not None:
                yield _span_edge(place, phase, request_id)
    for request_id, thread in spans.items():  # Its gateway died, or the journal ends.
        yield _span_edge(last_places[thread], "e", request_id)


def _span_edge(place: dict[str, Any], phase: str, request_id: str) -> dict[str, Any]:
    return {**place, "ph": phase, "cat": "request", "name": request_id, "id": request_id}


def _request_edges(turn: Turn) -> Iterator[tuple[str, str]]:
    """Where a request's span begins ("b") and ends ("e")."""
    for message in turn.received:
        if message["type"] in ("Request", "Cancel"):
            yield "b" if message["type"] == "Request" else "e", message["id"]
    for to, message, _ in turn.sent:
        if to == "client" and (message["type"] == "Failed" or message.get("finish_reason")):
            yield "e", message["id"]
