"""Running one actor's core again from its journal, with no other process."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from greenroom.actors.runtime.core import Core, import_core
from greenroom.actors.runtime.journal import Header, JournalError, Received, Sent, decode_record, read_records, segments
from greenroom.messages.base import UNREADABLE
from greenroom.messages.cast import Actor
from greenroom.messages.wire import MESSAGE_VERSION, CoreMessage, encode

Addressed = tuple[str, CoreMessage, int]


class Turn(NamedTuple):
    """A recorded turn, and a core in the state that came just before it."""

    core: Core[Any]
    received: Sequence[CoreMessage]
    sent: Sequence[Addressed] | None  # None if the actor died in this turn.


class Difference(NamedTuple):
    recorded: Addressed | None
    replayed: Addressed | None


def turns(folder: Path, actor: Actor, implementation: str | None = None) -> Iterator[Turn]:
    """Every turn of every incarnation that the journal still holds. The caller runs each before taking the next."""
    cores: dict[bytes, Core[Any]] = {}  # An executor loads the weights as it is built, so each is built once.
    for path in segments(folder, actor):
        records = _typed_records(path)
        header = next(records, None)
        if not isinstance(header, Header):  # Killed as it began the file.
            continue
        name = implementation or header.setup.implementation
        if (key := encode((name, header.plan))) not in cores:
            own = folder if header.setup.replica_label is None else folder.resolve().parent  # The model's.
            options = replace(header.setup.options, record=str(own))  # It may have been moved, with its media.
            cores[key] = import_core(actor, name).build_for_replay(replace(header.setup, options=options), header.plan)
        core = cores[key]
        core.restore(header.snapshot)
        for received, sent in zip_longest(records, records):
            if not (isinstance(received, Received) and isinstance(sent, Sent | None)):
                raise JournalError(f"{path} has its records out of order")
            yield Turn(core, received.messages, sent.sends if sent else None)


def first_difference(recorded: Sequence[Addressed], replayed: Sequence[Addressed]) -> Difference | None:
    """Compares the encoded bytes, so that a float must match to the bit."""
    pairs = zip_longest(recorded, replayed)
    return next((Difference(old, new) for old, new in pairs if encode(old) != encode(new)), None)


class _Versioned(msgspec.Struct):
    message_version: int = MESSAGE_VERSION


def _typed_records(path: Path) -> Iterator[Header | Received | Sent]:
    for index, record in enumerate(read_records(path)):
        try:
            if (
                not index
                and (version := msgspec.msgpack.decode(record, type=_Versioned).message_version) != MESSAGE_VERSION
            ):
                raise JournalError(
                    f"{path} has messages of version {version}; this Greenroom replays {MESSAGE_VERSION}"
                )
            yield decode_record(record)
        except UNREADABLE as error:
            raise JournalError(f"{path} has a record that can't be read: {error}") from error
