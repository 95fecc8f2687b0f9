"""Collects what a parser finds, as pieces."""

from itertools import groupby

from greenroom.messages.structure import CallArguments, CallStart, Content, Piece, Thought
from greenroom.models.dialects.scanner import Sink


class Prose:
    """Text between markers. Whitespace that only pads markup, before the first word or after the last, is dropped."""

    def __init__(self, sink: Sink) -> None:
        self.verbatim = sink
        self._space: list[str] = []
        self._begun = False
        self._beside_markup = False

    def write(self, text: str) -> None:
        if words := text.rstrip():
            padded = "".join(self._space) + words
            self.verbatim(padded.lstrip() if self._beside_markup and not self._begun else padded)
            self._space, self._begun, self._beside_markup = [], True, False
        self._space.append(text[len(words) :])

    def markup(self) -> None:
        self._beside_markup = True

    def paragraph(self) -> None:
        """Markup that parts what came before from whatever follows."""
        self._space, self._beside_markup = ["\n"], True

    def end(self) -> None:
        if not self._beside_markup:
            self.verbatim("".join(self._space))


class Transcript:
    def __init__(self) -> None:
        self._found: list[tuple[type[Piece], int, str]] = []
        self._index = -1
        self.content = Prose(lambda text: self._add(Content, text))
        self.thought = Prose(lambda text: self._add(Thought, text))

    def call(self, name: str) -> None:
        self._index += 1
        self._add(CallStart, name)
        self.content.markup()

    def arguments(self, text: str) -> None:
        self._add(CallArguments, text)

    def drain(self) -> list[Piece]:
        pieces: list[Piece] = []
        for (kind, index), group in groupby(self._found, lambda found: found[:2]):
            text = "".join(found[2] for found in group)
            pieces.append(kind(text) if issubclass(kind, Content | Thought) else kind(index, text))
        self._found.clear()
        return pieces

    def _add(self, kind: type[Piece], text: str) -> None:
        if text:
            self._found.append((kind, self._index, text))
