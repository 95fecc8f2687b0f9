"""What goes into one forward pass, and what comes out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.messages.media import Span, spans_within
from greenroom.messages.sampling import Logprobs, Sampling

INT32_MAX = 2**31 - 1

# What a pick holds in place of a token.
NOT_FINITE = -1
ALL_RULED_OUT = -2
# What a chunk may hold as its only token: that which its seat's last chunk picked, and the host has yet to hear of.
# It can't follow a chunk with drafts, since the host must hear how many were right to know the position.
PICKED = -3
NO_SEAT = -1
NO_ADAPTER = -1


def biases_of(sampling: Sampling) -> NDArray[np.float64]:
    """A view with two rows: the token ids, and their biases."""
    return np.frombuffer(sampling.logit_bias, np.float64).reshape(2, -1)


class Draft(NamedTuple):
    """What steers the pick that follows a drafted token. The fields are those of a chunk."""

    allowed: bytes | None = None
    banned: Sequence[int] = ()


class Steer(NamedTuple):
    """All that steers one of a chunk's picks. The fields are those of a chunk."""

    allowed: bytes | None
    banned: Sequence[int]
    counts: Mapping[int, int] | None
    rivals: int

    def changes_logits(self, sampling: Sampling) -> bool:
        return self.allowed is not None or bool(sampling.logit_bias or self.banned or self.counts or self.rivals)


class Chunk(NamedTuple):
    """Tokens of one sequence, to compute at the positions from `start` on.

    It may end in drafts, which are guesses at its picks. Its first pick then follows the last token that is no draft,
    and another follows each draft for as long as they were right. A wrong draft's KV is just written over later.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[Sequence[int]]  # For each cache group, a page table from position 0, or a source and a target slot.
    sampling: Sampling | None  # How to pick the next token, if one is wanted.
    allowed: bytes | None = None  # Token t may be picked if bit t % 8 of byte t // 8 is there and set.
    banned: Sequence[int] = ()
    counts: Mapping[int, int] | None = None  # For penalties: how often each token seen so far is in the output.
    targets: Sequence[int] = ()  # Known tokens to score. Each follows the token at the same index.
    target_top: int = 0  # How many of the likeliest tokens each score lists.
    seat: int = NO_SEAT  # Where a GPU keeps the sequence's tables and its last pick from one step to the next.
    continues: bool = False  # The seat's last chunk reached `start`, so only the pages from there on are news.
    regime: int = 0  # Which row of RoPE frequencies it uses, where there are several.
    adapter: int = NO_ADAPTER  # The slot of its adapter.
    drafts: Sequence[Draft] = ()  # One for each drafted token at the end of `tokens`. They add themselves to `counts`.
    spans: Sequence[Span] = ()  # All of its sequence's, in order. It can't end inside a whole one.
    rivals: int = 0  # If the tokens from this id on are together likelier than each earlier one, only they may win.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def own_spans(self) -> list[Span]:
        """Those that it has tokens of."""
        return spans_within(self.spans, self.start, self.end)

    @property
    def horizons(self) -> list[int]:
        """The last position that each token sees, or nothing if that is always its own."""
        wholes = [span for span in self.own_spans if span.whole]
        horizons = list(range(self.start, self.end)) if wholes else []
        for span in wholes:
            first = max(span.start, self.start)
            horizons[first - self.start : span.end - self.start] = [span.end - 1] * (span.end - first)
        return horizons

    @property
    def drafted(self) -> Sequence[int]:
        return self.tokens[len(self.tokens) - len(self.drafts) :]

    @property
    def picked_rows(self) -> int:
        """How many of its last rows have a pick."""
        return 0 if self.sampling is None else 1 + len(self.drafts)

    @property
    def sampled_rows(self) -> int:
        """How many of its rows need logits."""
        return min(len(self.tokens), len(self.targets) + self.picked_rows)

    def steers(self) -> Iterator[Steer]:
        """One for each picked row."""
        yield Steer(self.allowed, self.banned, counts := self.counts, self.rivals)
        for token, draft in zip(self.drafted, self.drafts, strict=True):
            counts = None if counts is None else {**counts, token: counts.get(token, 0) + 1}
            yield Steer(draft.allowed, draft.banned, counts, self.rivals)


class Pick(NamedTuple):
    token: int  # Or NOT_FINITE or ALL_RULED_OUT. It is 0 for a chunk that has only targets.
    logprobs: Logprobs | None
    scores: tuple[Logprobs, ...] = ()  # One for each target, unless the token is NOT_FINITE.
    further: tuple["Pick", ...] = ()  # The pick after each draft that was right. The last may be one that failed.
    vector: bytes | None = None  # A model that pools gives these float32s, with the token 0.

    def verify(self, drafted: Sequence[int], later: Iterable["Pick"]) -> "Pick":
        """Adds the picks that follow the drafts, up to the first wrong one. No more of `later` is read."""
        picks, rest = [self], iter(later)
        for token in drafted:
            if picks[-1].token != token:
                break
            picks.append(next(rest))
        return self._replace(further=tuple(picks[1:])) if len(picks) > 1 else self
