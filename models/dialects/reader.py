"""An answer's text to content, reasoning and calls, as it streams."""

from greenroom.messages.structure import Piece, Reading
from greenroom.models.dialects.registry import CALL_FORMATS, REASONING_FORMATS
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript


class Reader:
    def __init__(self, reading: Reading) -> None:
        self._scanner, self._out = Scanner(), Transcript()
        self._parse = _read(self._scanner, self._out, reading)

    def push(self, text: str, *, final: bool = False) -> list[Piece]:
        """The pieces that this text makes certain. `final` releases all that was held back."""
        self._scanner.feed(text, final=final)
        next(self._parse, None)
        return self._out.drain()


def markers(reading: Reading) -> frozenset[str]:
    """The special tokens that a Reader must be shown, even where the client has them skipped."""
    calls = CALL_FORMATS[reading.calls].markers if reading.calls else ()
    reasoning = REASONING_FORMATS[reading.reasoning].markers if reading.reasoning else ()
    return frozenset(calls + reasoning)


def _read(scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
    reasoning = REASONING_FORMATS[reading.reasoning] if reading.reasoning else None
    if reasoning:
        yield from reasoning.read(scanner, out, reading)
    if reading.calls and not (reasoning and reasoning.reads_calls):
        yield from CALL_FORMATS[reading.calls].read(scanner, out, reading)
    yield from scanner.rest(out.content.verbatim if reading.constrained else out.content.write)
    out.thought.end()
    out.content.end()
