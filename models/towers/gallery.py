"""The cache of encoded pieces. One that is missing is encoded when a step needs it, so it has nothing to recover."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from greenroom.kernels.step import Chunk
from greenroom.messages.media import make_room
from greenroom.models.processors.processor import Arrays
from greenroom.models.towers.tower import Encode, Encodings, Piece


def _no_media(digest: str) -> Arrays:
    raise ValueError("this runner was given no media")


class Supply(NamedTuple):
    """Where a runner finds media, and the sizes that its tower works to."""

    fetch: Callable[[str], Arrays] = _no_media
    step_patches: int = 0
    cache_tokens: int = 0


class Gallery:
    def __init__(self, encode: Encode, supply: Supply) -> None:
        self._encode = encode
        self._supply = supply
        self._tokens: dict[str, int] = {}
        self._encodings: dict[str, Tensor] = {}

    def encodings_for(self, chunks: Sequence[Chunk]) -> Encodings:
        spans = {span.content: span for chunk in chunks for span in chunk.own_spans if span.digest}
        if missing := [span for content, span in spans.items() if content not in self._encodings]:
            encoded = self._encode([Piece(span, self._supply.fetch(span.digest)) for span in missing])
            self._encodings.update(zip((span.content for span in missing), encoded, strict=True))
        for content in make_room(self._tokens, spans.values(), self._supply.cache_tokens):
            del self._encodings[content]
        return self._encodings
