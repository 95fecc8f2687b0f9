"""What a model that reads media gives the runner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from greenroom.kernels.step import Chunk
from greenroom.messages.media import Span
from greenroom.models.cache import Cache
from greenroom.models.processors.processor import Arrays
from greenroom.models.towers.studio import Studio

Encodings = Mapping[str, Tensor]  # By `Span.content`. Each has a row for each of the span's tokens.


class Piece(NamedTuple):
    span: Span
    arrays: Arrays  # Of its whole medium.


Encode = Callable[[Sequence[Piece]], list[Tensor]]  # A piece's bits don't depend on the others.


class Tower(Protocol):
    scratch: Cache  # One room serves all its layers, since each is done with a piece before the next starts.

    def stage(self, studio: Studio) -> Encode: ...


@runtime_checkable
class Perceiver(Protocol):
    tower: Tower

    def feed(self, chunks: Sequence[Chunk], encodings: Encodings) -> None:
        """Called before every launch, to write the activations that the model is `given`."""


def encoded_rows(chunks: Sequence[Chunk], encodings: Encodings) -> Iterator[tuple[slice, Tensor]]:
    """The rows of a step whose tokens stand for media, and what goes in them."""
    first_row = 0
    for chunk in chunks:
        for span in chunk.own_spans:
            start, end = max(span.start, chunk.start), min(span.end, chunk.end)
            rows = slice(first_row + start - chunk.start, first_row + end - chunk.start)
            yield rows, encodings[span.content][start - span.start : end - span.start]
        first_row += len(chunk.tokens)
