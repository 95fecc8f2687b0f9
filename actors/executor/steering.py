"""What a sequence's rules and its own tokens do to its next pick. All of it is derived from those tokens."""

from collections.abc import Callable, Mapping, Sequence
from operator import call
from typing import Protocol

from greenroom.kernels.step import Draft
from greenroom.messages.steps import Grammar, Rules, Terms, Timestamps
from greenroom.models.grammar import GrammarError

Mask = bytes | None


class Guide(Protocol):
    def mask(self, output_ids: Sequence[int]) -> bytes: ...


class Steering:
    def __init__(
        self,
        terms: Terms,
        make_guide: Callable[[Grammar], Guide],
        do_now: Callable[[Callable[[], Mask]], Mask] = call,
    ) -> None:
        """`do_now` runs the making of each mask that a step waits for."""
        self._do_now = do_now
        self._masks: dict[tuple[int, ...], Mask] = {}  # By the drafted tokens that follow `_masked` known ones.
        self._masked = 0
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
        timestamps = terms.rules.timestamps
        self.reads_tokens = self._penalizes or bool(
            terms.rules.grammar or timestamps or self._bad_words.keys() - {None}
        )
        self.rivals = timestamps.first_id if timestamps else 0  # As a chunk's.

    def allowed(self, tokens: Sequence[int]) -> bytes | None:
        """With a grammar this may be slow, but only the first time that it is asked of the same tokens."""
        if self._rules.grammar is None:
            return self._allowed
        self._guide = self._guide or self._make_guide(self._rules.grammar)
        mask = self._guide.mask(tokens[self._terms.prompt_tokens :])
        return mask if self._allowed is None else (_bits(mask) & _bits(self._allowed)).to_bytes(len(mask), "little")

    def allowed_after(self, tokens: Sequence[int], drafted: Sequence[int] = ()) -> Mask:
        """For the step's thread. A drafter and the step that verifies its draft make each mask once between them."""
        if timestamps := self._rules.timestamps:
            return _timestamp_mask(timestamps, [*tokens[self._terms.prompt_tokens :], *drafted])
        if self._rules.grammar is None:
            return self._allowed
        if self._masked != len(tokens):
            self._masks, self._masked = {}, len(tokens)
        if (path := tuple(drafted)) not in self._masks:
            self._masks[path] = self._do_now(lambda: self.allowed([*tokens, *path]))
        return self._masks[path]

    def along(self, tokens: list[int], drafted: Sequence[int]) -> list[Draft]:
        """What steers the pick after each drafted token, up to the first that the rules would not let be picked."""
        if self.idle:
            return [Draft()] * len(drafted)
        steers: list[Draft] = []
        allowed, path = self.allowed_after(tokens), list(tokens)
        banned = self.banned(path, allowed)
        for count, token in enumerate(drafted, 1):
            if token in banned or not (allowed is None or _bits(allowed[token // 8 : token // 8 + 1]) >> token % 8 & 1):
                break
            path.append(token)
            try:
                allowed = self.allowed_after(tokens, drafted[:count])
            except GrammarError:  # It is the request's error only if the answer gets there.
                break
            steers.append(Draft(allowed, banned := self.banned(path, allowed)))
        return steers

    def banned(self, tokens: list[int], allowed: bytes | None) -> list[int]:
        produced, stop_ids = len(tokens) - self._terms.prompt_tokens, self._terms.stop_ids
        banned = [word[0] for word in self._bad_words.get(None, ())]
        banned += [
            last
            for *lead, last in self._bad_words.get(tokens[-1], ())
            if len(lead) <= produced and tokens[len(tokens) - len(lead) :] == lead
        ]
        banned += () if produced else self._rules.bad_openings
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


def _timestamp_mask(rule: Timestamps, output: Sequence[int]) -> bytes:
    times = [token for token in output if token >= rule.first_id]
    if not times:
        bits = _run(rule.first_id, rule.latest_opening_id + 1)
    elif output[-1] < rule.first_id:  # Within a segment, which can't end when it began.
        bits = _run(0, rule.first_id) | _run(times[-1] + 1, rule.stop_id)
    elif len(output) == 1 or output[-2] >= rule.first_id:  # One has just begun.
        bits = _run(0, rule.first_id)
    else:  # One has just ended, so the next begins or the answer ends.
        bits = _run(rule.text_stop_id, rule.first_id) | _run(times[-1], rule.stop_id)
    return bits.to_bytes(-(-rule.stop_id // 8), "little")


def _run(first: int, stop: int) -> int:
    return (1 << stop) - (1 << first)


def _bitmask(ids: Sequence[int]) -> bytes:
    mask = bytearray(max(ids, default=0) // 8 + 1)
    for token in ids:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


def _bits(mask: bytes) -> int:
    return int.from_bytes(mask, "little")
