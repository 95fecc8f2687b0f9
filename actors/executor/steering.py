"""What a sequence's rules and its own tokens do to its next pick. All of it is derived from those tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from greenroom.messages.steps import Grammar, Rules, Terms


class Guide(Protocol):
    def mask(self, output_ids: Sequence[int]) -> bytes: ...


class Steering:
    def __init__(self, terms: Terms, make_guide: Callable[[Grammar], Guide]) -> None:
        self._terms = terms
        self._rules = terms.rules
        self._make_guide = make_guide
        self._guide: Guide | None = None
        self._allowed = None if terms.rules.allowed_ids is None else _bitmask(terms.rules.allowed_ids)
        self._bad_words: dict[int | None, list[tuple[int, ...]]] = {}  # By the token before their last, if any.
        for word in terms.rules.bad_words:
            self._bad_words.setdefault(word[-2] if len(word) > 1 else None, []).append(word)
        self._counts: dict[int, int] = {}
        self._counted = 0
        sampling = terms.sampling
        self._penalizes = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty) != (
            1,
            0,
            0,
        )
        self.idle = terms.rules == Rules() and not self._penalizes  # As for most requests.
        # Whether it needs the token just picked, and not only how many there are.
        self.reads_tokens = self._penalizes or bool(terms.rules.grammar or self._bad_words.keys() - {None})

    def allowed(self, tokens: Sequence[int]) -> bytes | None:
        """With a grammar this may be slow, but only the first time that it is asked of the same tokens."""
        if self._rules.grammar is None:
            return self._allowed
        self._guide = self._guide or self._make_guide(self._rules.grammar)
        mask = self._guide.mask(tokens[self._terms.prompt_tokens :])
        return mask if self._allowed is None else (_bits(mask) & _bits(self._allowed)).to_bytes(len(mask), "little")

    def banned(self, tokens: list[int], allowed: bytes | None) -> list[int]:
        produced, stop_ids = len(tokens) - self._terms.prompt_tokens, self._terms.stop_ids
        banned = [word[0] for word in self._bad_words.get(None, ())]
        banned += [
            last
            for *lead, last in self._bad_words.get(tokens[-1], ())
            if len(lead) <= produced and tokens[len(tokens) - len(lead) :] == lead
        ]
        # An answer that has completed its grammar must be let end, however short it is.
        if produced < self._rules.min_tokens and (allowed is None or _bits(allowed) & ~_bits(_bitmask(stop_ids))):
            banned += stop_ids
        return banned

    def counts(self, tokens: Sequence[int]) -> Mapping[int, int] | None:
        """Each token seen, and how often it is in the output."""
        if not self._penalizes:
            return None
        for position in range(self._counted, len(tokens)):
            token = tokens[position]
            self._counts[token] = self._counts.get(token, 0) + (position >= self._terms.prompt_tokens)
        self._counted = len(tokens)
        return self._counts


def _bitmask(ids: Sequence[int]) -> bytes:
    mask = bytearray(max(ids, default=0) // 8 + 1)
    for token in ids:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


def _bits(mask: bytes) -> int:
    return int.from_bytes(mask, "little")
