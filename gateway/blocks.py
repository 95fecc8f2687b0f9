"""An answer's pieces, joined into the blocks that protocols show: reasoning, text and tool calls."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from greenroom.messages.requests import Delta
from greenroom.messages.structure import CallArguments, CallStart, Content, Piece, Thought


class ToolCall(NamedTuple):
    number: int
    name: str | None  # None if the call began in an earlier delta.
    arguments: str


class Utterance(NamedTuple):
    text: str
    thought: str
    calls: list[ToolCall]


Block = Content | Thought | ToolCall


def blocks(deltas: Iterable[Delta]) -> list[Block]:
    joined: list[Block] = []
    for kind, group in groupby((piece for delta in deltas for piece in delta.pieces), key=_kind):
        first, *rest = group
        text = "".join(piece.text for piece in (first, *rest) if not isinstance(piece, CallStart))
        name = first.name if isinstance(first, CallStart) else None
        joined.append(ToolCall(kind, name, text) if isinstance(kind, int) else kind(text))
    return joined


def by_kind(deltas: Iterable[Delta]) -> Utterance:
    """For a reply that has one place for each kind of block."""
    found = blocks(deltas)
    text, thought = ("".join(block.text for block in found if isinstance(block, kind)) for kind in (Content, Thought))
    return Utterance(text, thought, [block for block in found if isinstance(block, ToolCall)])


def _kind(piece: Piece) -> type[Content | Thought] | int:
    return piece.index if isinstance(piece, CallStart | CallArguments) else type(piece)
