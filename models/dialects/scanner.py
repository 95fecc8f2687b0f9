"""Text that arrives in pieces, read as if it were all there.

A parser is a generator, and yields when it needs more text. No method decides anything before the text settles it, so
the result is the same however the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._tape: list[str] | None = None

    def feed(self, text: str, *, final: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, final

    def record(self) -> list[str]:
        """A list that collects all that is consumed, until `stop_recording`."""
        self._tape = []
        return self._tape

    def stop_recording(self) -> None:
        self._tape = None

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        if self._tape is not None:
            self._tape.append(taken)
        return taken

    def peek(self, count: int = 1) -> Parse[str]:
        """The next characters. There are fewer only at the end of the answer."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, *markers: str) -> Parse[str | None]:
        """The marker that comes next, if one does. No marker may be the start of another."""
        while True:
            for marker in markers:
                if self._text.startswith(marker, self._at):
                    return marker
            if self._ended or not self._may_become(markers):
                return None
            yield

    def accept(self, *markers: str) -> Parse[str | None]:
        if marker := (yield from self.sees(*markers)):
            self.take(len(marker))
        return marker

    def ends_within(self, *markers: str) -> Parse[bool]:
        """Whether the answer ends before one of these markers is complete."""
        return not (yield from self.sees(*markers)) and self._may_become(markers)

    def expect(self, *markers: str) -> Parse[str | None]:
        """Like `accept`, where only markup can follow: a marker that the answer's end cut short goes too."""
        if (yield from self.ends_within(*markers)):
            self.take(len(self._text))
        return (yield from self.accept(*markers))

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Parse[None]:
        """Passes on a run of characters. The pattern is one character class and a star."""
        while True:
            match = characters.match(self._text, self._at)
            if match and match.end() > self._at:
                sink(self.take(match.end() - self._at))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def run(self, characters: re.Pattern[str] = SPACE) -> Parse[str]:
        parts: list[str] = []
        yield from self.stream(characters, parts.append)
        return "".join(parts)

    def up_to(self, markers: tuple[str, ...], sink: Sink) -> Parse[str | None]:
        """Passes on the text before the first marker. None is the end of the answer."""
        plain = _anything_but(markers)
        while True:
            yield from self.stream(plain, sink)
            if marker := (yield from self.sees(*markers)):
                return marker
            if not (character := self.take(1)):
                return None
            sink(character)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parse[str | None]:
        """Like `up_to`, and consumes the marker."""
        if marker := (yield from self.up_to(markers, sink)):
            self.take(len(marker))
        return marker

    def rest(self, sink: Sink) -> Parse[None]:
        yield from self.until((), sink)

    def _may_become(self, markers: tuple[str, ...]) -> bool:
        left = len(self._text) - self._at
        return any(left < len(marker) and marker.startswith(self._text[self._at :]) for marker in markers)


@cache
def _anything_but(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join({marker[0] for marker in markers}))
    return re.compile(f"[^{initials}]*" if markers else "(?s).*")
