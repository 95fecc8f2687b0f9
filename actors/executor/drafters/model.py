"""A small model that picks as the target will, with the same settings and the same noise.

So it needn't guess how a draw will fall. Where the two models roughly agree on the odds, the same token wins in both.
"""

from collections.abc import Sequence
from math import prod

from msgspec.structs import replace

from greenroom.actors.executor.drafters.confidence import RIVALS, chance_of
from greenroom.actors.executor.drafters.drafter import Ask, Draft, Drafter
from greenroom.actors.executor.drafters.reader import Reader
from greenroom.kernels.step import Chunk, biases_of
from greenroom.models.grammar import GrammarError
from greenroom.models.runner import Runner

_CATCH_UP_STEPS = 4  # How many full steps' tokens it reads at a time. At a tenth of the size, that takes under a step.
_LEAST_REACH = 0.3  # A draft ends once it is less likely than this to be right so far.


class DraftModel(Drafter):
    def __init__(self, target: Runner) -> None:
        assert target.draft and target.info.whole_group is not None
        self._reader = Reader(target.draft, target.info.whole_group)
        self._vocab_size = target.draft.info.vocab_size
        self._target_vocab_size = target.info.vocab_size
        self._catch_up_tokens = _CATCH_UP_STEPS * target.limits.tokens

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        tokens: dict[str, list[int]] = {ask.id: [] for ask in asks}
        chances: dict[str, list[float]] = {ask.id: [] for ask in asks}
        going = self._caught_up(asks)
        while work := [(ask, chunk) for ask in going if (chunk := self._chunk(ask, tokens[ask.id]))]:
            going = []
            for (ask, chunk), pick in zip(work, self._reader.run(work), strict=True):
                assert pick
                if not pick.logprobs or pick.token >= self._target_vocab_size or pick.token in ask.terms.stop_ids:
                    continue  # A pick that failed has no logprobs.
                tokens[ask.id].append(pick.token)
                chances[ask.id].append(chance_of(pick.token, pick.logprobs, chunk))
                if len(tokens[ask.id]) < ask.most_tokens and prod(chances[ask.id]) >= _LEAST_REACH:
                    going.append(ask)
        return [Draft(tokens[ask.id], chances[ask.id]) for ask in asks]

    def forget(self, sequence_id: str) -> None:
        self._reader.forget(sequence_id)

    def _caught_up(self, asks: Sequence[Ask]) -> list[Ask]:
        """A long backlog is read over several steps, so as not to stall the streams.

        Tokens count against that even if their KV turns out to be there, since in a replay it won't be.
        """
        ready, spare_tokens = [], self._catch_up_tokens
        for ask in asks:
            backlog = len(ask.tokens) - ask.bookmark.read_tokens
            if backlog > self._reader.slack_tokens:
                backlog = min(backlog, spare_tokens)
                spare_tokens -= backlog
            ask.bookmark.read_tokens += backlog
            self._reader.catch_up(ask, ask.bookmark.read_tokens)
            if ask.bookmark.read_tokens == len(ask.tokens):
                ready.append(ask)
        return ready

    def _chunk(self, ask: Ask, drafted: Sequence[int]) -> Chunk | None:
        """None if the sequence's grammar can't go on from there."""
        sampling, steering, size = ask.terms.sampling, ask.steering, self._vocab_size
        biases = biases_of(sampling)
        bias = biases.compress(biases[0] < size, axis=1).tobytes()
        chunk = self._reader.next_chunk(ask, drafted)
        chunk = chunk._replace(sampling=replace(sampling, top_logprobs=RIVALS, logit_bias=bias))
        if steering.idle:
            return chunk
        try:
            allowed = steering.allowed_after(ask.tokens, drafted)
        except GrammarError:
            return None
        banned = [token for token in steering.banned([*ask.tokens, *drafted], allowed) if token < size]
        if (counts := steering.counts(ask.tokens)) is not None:
            counts = {token: count for token, count in counts.items() if token < size}
            for token in drafted:
                counts[token] = counts.get(token, 0) + 1
        return chunk._replace(allowed=allowed, banned=banned, counts=counts)
