"""One answer's way from tokens to text and pieces. Adding the same tokens again rebuilds it exactly."""

from typing import NamedTuple

from greenroom.actors.detokenizer.text import TextStream
from greenroom.messages.requests import FinishReason, Stopping
from greenroom.messages.structure import Piece, Reading
from greenroom.models.dialects import Reader, markers
from greenroom.models.vocabulary import Vocabulary


class Added(NamedTuple):
    """The fields of a Delta that follow from the tokens alone, in its order."""

    text_offset: int
    text: str
    held: int
    parsed: tuple[Piece, ...] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None


class Transcript:
    def __init__(self, vocabulary: Vocabulary, stopping: Stopping, reading: Reading | None = None) -> None:
        self._vocabulary = vocabulary
        self._stopping = stopping
        self._text = TextStream(stopping.strings, stopping.include_stop)
        self._reader = None if reading is None else Reader(reading)
        self._markers = set() if reading is None else {marker.encode() for marker in markers(reading)}
        self._tokens = 0
        self._characters = 0

    def add(self, token: int) -> Added:
        stopping, offset, held = self._stopping, self._characters, len(self._text.held)
        self._tokens += 1
        reason = stopping.reason(token, self._tokens)
        data = b"" if reason == "stop" and not stopping.include_stop else self._shown(token)
        text, stop_string = self._text.push(data, final=bool(reason), may_stop=self._tokens > stopping.min_tokens)
        self._characters += len(text)
        reason = "stop" if stop_string else reason
        parsed = tuple(self._reader.push(text, final=bool(reason))) if self._reader else None
        return Added(offset, text, held, parsed, reason, stop_string or (token if token in stopping.stop_ids else None))

    def _shown(self, token: int) -> bytes:
        piece = self._vocabulary.piece(token)
        hidden = self._stopping.skip_special and token in self._vocabulary.special_ids and piece not in self._markers
        return b"" if hidden else piece
