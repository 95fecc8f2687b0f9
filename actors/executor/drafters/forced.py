"""Tokens that a grammar forces, such as a schema's keys, put into another drafter's drafts.

A grammar forces text, which the model may still spell in any tokens, so these too are verified. They are read off the
masks, which verifying needs anyway. llguidance can give forced text itself, but only all of it, however long it is.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from greenroom.actors.executor.drafters.drafter import Ask, Computed, Draft, Drafter
from greenroom.models.grammar import GrammarError

_MOST_SPELLINGS = 32  # A mask that allows more tokens than this is taken to leave a choice of text.
_ONLY_CHANCE, _WORD_CHANCE, _MARKS_CHANCE = 1.0, 0.9, 0.7
_LEAST_REACH = 0.04  # Where a draft is less likely to get to than this, it isn't worth a mask.


class Forcing(Drafter):
    def __init__(self, drafter: Drafter, spell: Callable[[int], bytes]) -> None:
        self.follows, self.serial = drafter.follows, drafter.serial
        self._drafter = drafter
        self._spell = spell

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        drafts = zip(asks, self._drafter.propose(asks), strict=True)
        return [self._correct(ask, draft) if ask.terms.rules.grammar else draft for ask, draft in drafts]

    def follow(self, computed: Sequence[Computed]) -> None:
        self._drafter.follow(computed)

    def forget(self, sequence_id: str) -> None:
        self._drafter.forget(sequence_id)

    def _correct(self, ask: Ask, draft: Draft) -> Draft:
        """The draft for as long as the grammar allows it, and then what the grammar forces."""
        guesses = zip(draft.tokens, draft.all_chances(), strict=True)
        tokens: list[int] = []
        chances, reach = [], 1.0
        while len(tokens) < ask.most_tokens and reach > _LEAST_REACH:
            try:
                allowed = int.from_bytes(ask.steering.allowed_after(ask.tokens, tokens) or b"", "little")
            except GrammarError:
                break
            token, chance = self._forced(allowed)
            guess, guess_chance = next(guesses, (None, 0.0))
            if guess is not None and allowed >> guess & 1 and (guess == token or guess_chance > chance):
                token, chance = guess, max(chance, guess_chance)
            else:
                guesses = zip((), (), strict=True)
            if token is None or token in ask.terms.stop_ids:
                break
            tokens.append(token)
            chances.append(chance)
            reach *= chance
        return Draft(tokens, chances)

    def _forced(self, allowed: int) -> tuple[int | None, float]:
        """If all the tokens allowed are the start of one text, the likeliest of them, and its chance."""
        if not 0 < allowed.bit_count() <= _MOST_SPELLINGS:
            return None, 0.0
        pieces = sorted((self._spell(token), token) for token in _members(allowed))
        if not all(longer.startswith(shorter) for (shorter, _), (longer, _) in pairwise(pieces)):
            return None, 0.0
        longest, token = pieces[-1]
        if len(pieces) == 1:
            return token, _ONLY_CHANCE
        if longest[-1:].isalnum() or not longest.isascii():
            return token, _WORD_CHANCE
        # Punctuation may or may not run on into what follows. Of a vocabulary's merges, the commoner have lower ids.
        return min(token for _, token in pieces[1:]), _MARKS_CHANCE


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (highest := bits.bit_length() - 1)
        bits ^= 1 << highest
