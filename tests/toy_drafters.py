"""Drafters that know the right answers, and make use of that well, badly or not at all."""

from greenroom.actors.executor.drafters.drafter import Draft, Drafter
from tests import toys


class Good(Drafter):
    serial = False

    def __init__(self, rng, truths, complaints):
        """`truths` has the tokens of each sequence, its prompt first. The executor would swallow an assertion."""
        self._rng, self._truths, self._complaints = rng, truths, complaints

    def propose(self, asks):
        return [Draft(self._guess(ask)) for ask in asks]

    def _guess(self, ask):
        self._check(ask.id, ask.tokens)
        return self._truths.get(ask.id, [])[len(ask.tokens) :][: ask.most_tokens]

    def _check(self, sequence_id, tokens):
        truth = self._truths.get(sequence_id, tokens)
        if list(tokens[: len(truth)]) != truth[: len(tokens)]:
            self._complaints.append(f"a drafter was told the wrong tokens of {sequence_id}")


class Bad(Good):
    def _guess(self, ask):
        return [self._rng.randrange(1, len(toys.PIECES)) for _ in range(ask.most_tokens)]


class Erratic(Good):
    """Right for a while, and then anything: too long, no token at all, one that the model refuses, or an exception."""

    def propose(self, asks):
        if self._rng.random() < 0.05:
            raise RuntimeError("a drafter's bug")
        return super().propose(asks)[: None if self._rng.random() < 0.95 else -1]

    def forget(self, sequence_id):
        raise KeyError(sequence_id)

    def _guess(self, ask):
        rng = self._rng
        right = super()._guess(ask._replace(most_tokens=rng.choice((0, 1, 3, 8, 99))))
        wrong = rng.choice(([], [], [1, 2, 3], [2] * 40, [toys.EOS, 1], [-1], [10**6], [toys.RAISES], [toys.GIVES_NAN]))
        return right + wrong


class Follower(Erratic):
    """Like a head, it must see each row that counts, once and in order."""

    follows = serial = True

    def __init__(self, *args):
        super().__init__(*args)
        self.followed = {}

    def follow(self, computed):
        for sequence_id, chunk, kept, tokens in computed:
            self._check(sequence_id, tokens)
            end = chunk.start + kept
            # A failed pass is not followed, so there may be a gap.
            if list(chunk.tokens[:kept]) != tokens[chunk.start : end] or chunk.start < self.followed.get(
                sequence_id, 0
            ):
                self._complaints.append(f"a drafter followed the wrong rows of {sequence_id}")
            self.followed[sequence_id] = end

    def forget(self, sequence_id):
        self.followed.pop(sequence_id, None)
