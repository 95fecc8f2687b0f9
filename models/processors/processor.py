"""What a family that reads media gives the tokenizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from greenroom.messages.media import MediaKind, Medium, Span

if TYPE_CHECKING:
    from numpy.typing import NDArray

Arrays = Mapping[str, "NDArray[Any]"]


class MediaError(Exception):
    """A file can't be used. The message is a sentence for the client, which says why."""


class Prepared(NamedTuple):
    """Each array is read from the store only when it is asked for, so keep what is large apart from what is small."""

    medium: Medium
    arrays: Arrays


class Processor(Protocol):
    """It is made from the checkpoint's folder, which must work with no media library installed."""

    def prepare(self, kind: MediaKind, path: Path) -> Arrays:
        """Decodes and resizes. A pure function of the file, which several threads may call at once."""


@runtime_checkable
class ChatProcessor(Processor, Protocol):
    marks: Mapping[MediaKind, str]  # What the chat template writes for one medium.
    reserved: Sequence[str]  # The tokens that the two methods look for. In a client's text they stay text.

    def expand(self, text: str, media: Sequence[Prepared]) -> str:
        """Puts each medium's tokens in place of the mark that the chat template wrote for it."""

    def spans(self, ids: Sequence[int], media: Sequence[Prepared]) -> tuple[Span, ...]:
        """Where each piece stands in the expanded text's tokens."""
