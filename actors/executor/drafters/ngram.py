"""Lookup: what followed a sequence's last few tokens the last time that they occurred in it."""

import sys
from array import array
from collections.abc import Sequence

from greenroom.actors.executor.drafters.drafter import Ask, Draft, Drafter
from greenroom.messages.speculation import MAX_DRAFT_TOKENS, MAX_LOOKUP_TOKENS, Speculation

_WINDOW_TOKENS = 1 << 17  # How far back it looks, which bounds its time and memory.
_USUAL_LENGTHS = 1, 24
# How often a match of each length goes on for one more token: a fit to chat, code, summaries and edits.
_CHANCES = [min(length**2 / (length**2 + 7), 0.98) for length in range(MAX_LOOKUP_TOKENS + MAX_DRAFT_TOKENS)]
_ARRAY_ENCODING = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"


class Lookup(Drafter):
    """A sequence is kept as a string with a character for each token, which is searched faster than any index could be
    kept up in Python, and needs no building when a long prompt joins."""

    serial = False

    def __init__(self, speculation: Speculation) -> None:
        least, most = speculation.prompt_lookup_min, speculation.prompt_lookup_max
        # As in vLLM, one of them alone stands for both.
        self._least_tokens = least or most or _USUAL_LENGTHS[0]
        self._most_tokens = most or least or _USUAL_LENGTHS[1]
        self._texts: dict[str, tuple[str, int]] = {}  # Each with the position that it ends at.

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        return [self._draft(self._text(ask.id, ask.tokens), ask.most_tokens) for ask in asks]

    def forget(self, sequence_id: str) -> None:
        self._texts.pop(sequence_id, None)

    def _text(self, sequence_id: str, tokens: Sequence[int]) -> str:
        text, end = self._texts.get(sequence_id, ("", 0))
        fresh = array("I", tokens[max(end, len(tokens) - _WINDOW_TOKENS) :])
        text = (text + str(fresh, _ARRAY_ENCODING, "surrogatepass"))[-_WINDOW_TOKENS:]
        self._texts[sequence_id] = text, len(tokens)
        return text

    def _draft(self, text: str, most_tokens: int) -> Draft:
        length, end = self._longest_match(text)
        if not length:
            return Draft()
        sequel = text[end : end + most_tokens]
        sequel = (sequel * most_tokens)[:most_tokens]  # One that reaches the end of the text is a loop, which goes on.
        return Draft(list(map(ord, sequel)), _CHANCES[length : length + most_tokens])

    def _longest_match(self, text: str) -> tuple[int, int]:
        """The length of the longest suffix that also occurs earlier, and where it last ended. It takes one scan."""
        length, end, wanted = 0, len(text), self._least_tokens
        while wanted <= self._most_tokens and (start := text.rfind(text[-wanted:], 0, end - 1)) >= 0:
            length, end = wanted, start + wanted
            while length < min(end, self._most_tokens) and text[end - length - 1] == text[-length - 1]:
                length += 1
            wanted = length + 1
        return length, end
