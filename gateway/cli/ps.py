"""`greenroom ps`."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import typer

from greenroom.actors.runtime.machine import proportional_bytes
from greenroom.actors.runtime.planning import size
from greenroom.gateway.cli.connection import connect
from greenroom.gateway.cli.documents import to_json
from greenroom.gateway.cli.parameters import Port
from greenroom.gateway.cli.printable import printable
from greenroom.messages.control import ListProcesses, Processes
from greenroom.messages.placements import Placement


def ps(port: Port = 8000, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the server's processes: epochs, restarts, queue depth and memory."""
    with connect(port) as server:
        answer = server.ask(ListProcesses(), Processes)
    rows = answer.rows
    if as_json:
        here = [{**msgspec.to_builtins(row), "memory_bytes": proportional_bytes(row.pid)} for row in rows]
        elsewhere = [{"actor": "replica", **msgspec.structs.asdict(one)} for one in answer.placed]
        print(to_json(here + [{k: v for k, v in one.items() if k != "known_to"} for one in elsewhere], 2))
        return
    places = [name for name in ("replica", "role", "rank") if any(getattr(row, name) is not None for row in rows)]
    heads = ("ACTOR", "PID", "EPOCH", "RESTARTS", "QUEUE", "MEMORY", *map(str.upper, places))
    line = "{:<24}{:>8}{:>7}{:>10}{:>7}{:>12}" + "{:>9}" * len(places) + "  {}"
    print(line.format(*heads, "MODEL" * any(row.model for row in rows)).rstrip())
    for row in rows:
        numbers = (row.pid, row.epoch, row.restarts, row.queue_depth, size(proportional_bytes(row.pid)))
        cells = ("-" if cell is None else cell for cell in (*numbers, *(getattr(row, name) for name in places)))
        print(line.format(row.actor, *cells, row.model or "").rstrip())
    if answer.placed:
        _print_placed(answer.placed)


def _print_placed(replicas: Sequence[Placement]) -> None:
    table: list[tuple[str, ...]] = [("REPLICA", "ROLE", "STATE", "ADDRESS", "PID", "RESTARTS", "MODEL", "PROBLEM")]
    for one in replicas:
        cells = (one.replica, one.role, one.state, one.address or one.node, one.pid, one.restarts, one.model)
        table.append((*("-" if cell in (None, "") else str(cell) for cell in cells), printable(one.problem or "")))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print()
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
