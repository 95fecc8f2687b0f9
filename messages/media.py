"""Images, video and audio. Their bytes never travel: actors find them in the store, by their digest."""

from collections.abc import Collection, Sequence
from typing import Literal

from greenroom.messages.base import Value

MediaKind = Literal["image", "video", "audio"]


class Medium(Value, frozen=True):
    """A file in a prompt. The gateway stores what a client sent or linked, and passes on only the digest."""

    kind: MediaKind
    digest: str = ""
    data: bytes = b""
    url: str = ""
    texts: int = 0  # How many of its turn's texts come before it.


class Span(Value, frozen=True):
    """A stretch of a prompt that is no plain causal text.

    With a digest, its tokens stand for one piece of a medium: a tile, some frames or a window of audio. A piece is
    the least that the model's tower can encode, and the three fields after `digest` say all about which it is.
    """

    start: int
    tokens: int
    whole: bool = False  # Its tokens all see each other, so no run may end inside it.
    digest: str = ""
    piece: int = 0
    patches: int = 0  # The rows that the tower computes for it.
    shape: tuple[int, ...] = ()  # For the family to fill, such as with a grid's height and width.

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @property
    def content(self) -> str:
        """The same wherever the piece stands, and in whatever prompt."""
        return f"{self.digest}:{self.piece}:{self.patches}:{self.shape}"


class Senses(Value, frozen=True):
    """What a model's tower takes. The sizes are those of the largest piece."""

    kinds: tuple[MediaKind, ...]
    piece_patches: int
    piece_tokens: int
    token_bytes: int  # Of what a piece is encoded to.


def spans_within(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    """Those of a prompt's spans, which are in order, that begin before `stop` and end after `start`."""
    if not spans or start >= spans[-1].end:
        return []
    return [span for span in spans if start < span.end and span.start < stop]


def unsplit(spans: Sequence[Span], end: int) -> tuple[int, int]:
    """The nearest places on either side of this one where a run may end, which is anywhere but in a whole span."""
    return next(((span.start, span.end) for span in spans_within(spans, end, end) if span.whole), (end, end))


def make_room(tokens: dict[str, int], used: Collection[Span], most_tokens: int) -> list[str]:
    """The cache of encoded pieces, after a step that uses these. Returns the contents that it has lost.

    The executor evicts by this rule, and the scheduler follows it to know what a step will cost.
    """
    contents = {span.content: span.tokens for span in used}
    for content in contents:
        tokens.pop(content, None)
    excess, evicted = sum(tokens.values()) + sum(contents.values()) - most_tokens if used else 0, []
    while tokens and excess > 0:
        evicted.append(oldest := next(iter(tokens)))
        excess -= tokens.pop(oldest)
    tokens |= contents
    return evicted
