"""Bytes in, certain text out: whole characters only, and nothing that a stop string may yet claim."""

import codecs

import msgspec


class TextStream(msgspec.Struct):
    stops: tuple[str, ...] = ()
    include_stop: bool = False
    undecoded: bytes = b""  # The start of a character.
    held: str = ""  # The start of a stop string.
    begun: dict[str, int] = {}  # How many characters of each stop string the text ends with.

    def push(self, data: bytes, *, final: bool = False, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text to send, and the stop string that ends it, if one does."""
        data = self.undecoded + data
        decoded, used = codecs.utf_8_decode(data, "replace", final)
        self.undecoded = data[used:]
        text = self.held + decoded
        # The stop that completes first wins, so that the cut doesn't depend on how the text was split into tokens.
        starts = {stop: text.find(stop, max(0, len(self.held) - len(stop) + 1)) for stop in self.stops if may_stop}
        if found := [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]:
            end, start, stop = min(found)
            return text[: end if self.include_stop else start], stop
        certain = len(text) if final else self._certain_length(text)
        self.held = text[certain:]
        return text[:certain], None

    def _certain_length(self, text: str) -> int:
        """A place where a stop string turned out not to start is never tried again."""
        for stop in set(self.stops):
            start = text.find(stop[0], max(len(self.held) - self.begun.get(stop, 0), len(text) - len(stop) + 1))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            self.begun[stop] = len(text) - start if start >= 0 else 0
        return len(text) - max(self.begun.values(), default=0)
