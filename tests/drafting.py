"""Drafts that are right up to a chosen place, checked against plain decoding."""

from collections import Counter
from itertools import cycle

from greenroom.kernels.step import Chunk, Draft
from greenroom.messages.sampling import Sampling

# Each pick depends on its position's noise and on the counts of the tokens before it.
STEERED = Sampling(seed=5, temperature=1.5, top_logprobs=2, frequency_penalty=2, repetition_penalty=1.3)


class Speaker:
    """One sequence, whose every position has a mask and bans of its own. `tables(start, end)` gives a chunk's."""

    def __init__(self, prompt, tables, vocab, sampling=STEERED, **fields):
        self.picks = []
        self._tokens, self._prompt_tokens, self._computed = list(prompt), len(prompt), 0
        self._tables, self._vocab, self._sampling, self._fields = tables, vocab, sampling, fields

    def chunk(self, drafted=()):
        tokens, start, known = [*self._tokens, *drafted], self._computed, len(self._tokens)
        first, *drafts = map(self._steering, range(known, len(tokens) + 1))
        counts = dict.fromkeys(self._tokens, 0) | Counter(self._tokens[self._prompt_tokens :])
        fields = self._fields | {"drafts": drafts, "continues": "seat" in self._fields and start > 0}
        return Chunk(tokens[start:], start, self._tables(start, len(tokens)), self._sampling, *first, counts, **fields)

    def take(self, pick):
        for each in (pick._replace(further=()), *pick.further):
            self.picks.append(each)
            self._tokens.append(each.token)
        self._computed = len(self._tokens) - 1

    def guess(self, expected, count, right):
        """So many of the next picks, with the one at `right` spoiled. Those after it are as they would have been."""
        tokens = [pick.token for pick in expected[len(self.picks) :][:-1][:count]]
        return [(token + (index == right)) % self._vocab for index, token in enumerate(tokens)]

    def _steering(self, position):
        allowed = bytes([0xFF ^ 0x11 << position % 4]) * -(-self._vocab // 8)
        return Draft(allowed, range(position % 3, self._vocab, 3))


def decode(run, speaker, count):
    while len(speaker.picks) < count:
        speaker.take(*run([speaker.chunk()]))
    return speaker.picks


def speculate(run, speakers, expected, guesses):
    """Runs all together until each has as many picks as `expected`. A guess is (drafts, right ones)."""
    guesses = cycle(guesses)
    while live := [speaker for speaker in speakers if len(speaker.picks) < len(expected)]:
        made = [next(guesses) for _ in live]
        chunks = [speaker.chunk(speaker.guess(expected, *guess)) for speaker, guess in zip(live, made, strict=True)]
        for speaker, chunk, (_, right), pick in zip(live, chunks, made, run(chunks), strict=True):
            assert len(pick.further) == min(right, len(chunk.drafts))
            speaker.take(pick)
    return [speaker.picks for speaker in speakers]
