"""`greenroom replay`."""

import sys
import traceback
from bdb import BdbQuit
from pathlib import Path
from typing import Annotated

import typer

from greenroom.actors.runtime.imports import keep_torch_out
from greenroom.actors.runtime.journal import JournalError
from greenroom.actors.runtime.logs import configure_logs
from greenroom.actors.runtime.replay import Addressed, Turn, first_difference, turns
from greenroom.gateway.cli.documents import one_line, unpack
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.journals import journal_of
from greenroom.gateway.cli.parameters import Folder, Model, Replica
from greenroom.messages.cast import Actor
from greenroom.messages.wire import encode


def replay(
    folder: Folder,
    actor: Actor,
    implementation: Annotated[
        str | None, typer.Argument(help="A class to run in place of the recorded one, as package.module:Name.")
    ] = None,
    stop_at: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Open a debugger just before the Nth message received.")
    ] = None,
    model: Model = None,
    replica: Replica = None,
) -> None:
    """Run one actor again from its journal, alone, and compare what it sends with what it sent."""
    folder = journal_of(folder, model, replica)
    configure_logs("error", actor)
    keep_torch_out(actor)
    sys.path.append(str(Path.cwd()))
    received = compared = 0
    for turn in turns(folder, actor, implementation):
        first, received = received + 1, received + len(turn.received)
        stopping = stop_at is not None and first <= stop_at <= received
        if turn.sent is None and not stopping:
            print(f"The {actor} of epoch {turn.core.epoch} ended while handling message {first}, which is not run.")
            continue
        try:
            replayed = _run(turn, debug=stopping)
        except BdbQuit:
            raise CommandError(f"stopped at message {first}") from None
        except JournalError:
            raise
        except Exception as error:
            traceback.print_exc()
            raise CommandError(f"the {actor} raised {type(error).__name__} at message {first}") from error
        if turn.sent is not None and (difference := first_difference(turn.sent, replayed)):
            print(f"The first difference is at message {first}, in epoch {turn.core.epoch}.")
            for message in turn.received:
                print("  received:", one_line(unpack(encode(message))))
            print("  recorded:", _show(difference.recorded))
            print("  replayed:", _show(difference.replayed))
            raise CommandError(
                f"the {actor} differs after {compared} messages matched; debug it with --stop-at {first}"
            )
        compared += len(turn.sent or ())
    if not compared:
        raise CommandError(f"compared 0 messages: {folder} holds nothing that the {actor} sent")
    if stop_at and stop_at > received:
        raise CommandError(f"there is no message {stop_at}: the {actor} received {received}")
    print(f"Compared {compared} messages that the {actor} sent, in answer to {received}: all match.")


def _run(turn: Turn, *, debug: bool) -> list[Addressed]:
    core, messages = turn.core, turn.received
    if debug:
        print("Stopped. See `messages` and `core.state`; `step` goes into the core, and `continue` goes on.")
        breakpoint()
    return list(core.handle(*messages))


def _show(send: Addressed | None) -> str:
    return f"to {send[0]}: {one_line(unpack(encode(send[1])), full=True)}" if send else "nothing more"
