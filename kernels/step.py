"""What goes into one forward pass, and what comes out."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.messages.media import Span, spans_within, unsplit
from greenroom.messages.model import PAGE_TOKENS, CacheKind, first_visible, pages_for
from greenroom.messages.sampling import MAX_TOP_LOGPROBS, Logprobs, Sampling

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


class _Group(NamedTuple):
    size: int  # In pages or slots.
    kind: CacheKind
    window: int

    def check(self, table: Sequence[int], chunk: Chunk, stores: bool) -> None:
        if self.kind == "recurrent":
            if len(table) != 2:
                raise ValueError(f"recurrent state needs a source and a target slot, not {len(table)} slots")
            return _check_range("slot", table, self.size)
        if self.kind == "latent" and chunk.horizons:
            raise ValueError("latent attention is causal, and can't run a span whose tokens all see each other")
        if self.kind == "cross" and not stores:
            first, end = 0, self.window
        else:
            first = chunk.start if stores or chunk.continues else first_visible(self.kind, self.window, chunk.start)
            end = chunk.end
        if len(table) < pages_for(end):
            raise ValueError(f"{end} tokens need {pages_for(end)} pages, not {len(table)}")
        return _check_range("page", table[first // PAGE_TOKENS : pages_for(end)], self.size)


@dataclass
class StepLimits:
    """What a step must stay within, since the kernels check nothing. Recording an operation narrows them."""

    tokens: int
    positions: int
    vocab_size: int = INT32_MAX
    chunks: int = INT32_MAX
    seats: int = 0
    adapters: int = 0  # Slots.
    guesses: bool = False  # Its picks are a head's: for one position further on, and perhaps not token ids.
    _groups: dict[int, _Group] = field(default_factory=dict)
    _uses: set[tuple[int, bool]] = field(default_factory=set)  # Since the last cut: a group, and whether to store.
    _crosses: bool = False

    @property
    def cache_groups(self) -> int:
        return max(self._groups, default=-1) + 1

    def reach_of(self, group: int) -> tuple[CacheKind, int]:
        return self._groups[group].kind, self._groups[group].window

    def use_group(
        self, group: int, size: int, kind: CacheKind = "full", window: int = 0, *, stores: bool = False
    ) -> None:
        """Notes that an operation reaches `size` pages, or slots of recurrent state, through a group's table."""
        known = self._groups.get(group, _Group(size, kind, window))
        windowed = kind in ("sliding", "chunked", "cross")
        if group < 0 or (known.kind, known.window) != (kind, window) or windowed != (window > 0):
            raise ValueError(f"cache group {group} can't be {kind} with a window of {window}")
        if kind == "cross" and window > self.positions:
            raise ValueError(f"cross attention to {window} keys needs as many positions, not {self.positions}")
        self._groups[group] = known._replace(size=min(size, known.size))
        self._uses.add((group, stores))
        self._crosses |= kind == "cross"

    def cut(self) -> Callable[[Sequence[Chunk]], None]:
        """Ends a routine, and returns what it must call before it runs.

        With cross attention, a step has pages only for the routine that it is meant for. So `check` leaves the tables
        to each routine.
        """
        uses, self._uses = self._uses, set()
        return lambda chunks: self._check_tables(chunks, uses if self._crosses else ())

    def check(self, chunks: Sequence[Chunk]) -> None:
        if (tokens := sum(len(chunk.tokens) for chunk in chunks)) > self.tokens:
            raise ValueError(f"a step holds at most {self.tokens} tokens, not {tokens}")
        if len(chunks) > self.chunks:
            raise ValueError(f"a step holds at most {self.chunks} chunks, not {len(chunks)}")
        for chunk in chunks:
            self._check_chunk(chunk)
        self._check_tables(chunks, self._uses if self._crosses else [(group, False) for group in self._groups])

    def _check_tables(self, chunks: Sequence[Chunk], uses: Iterable[tuple[int, bool]]) -> None:
        for index, stores in uses:
            for chunk in chunks:
                self._groups[index].check(chunk.pages[index], chunk, stores)

    def _check_chunk(self, chunk: Chunk) -> None:
        end = chunk.end
        if not 0 <= chunk.start < end <= self.positions:
            raise ValueError(f"positions {chunk.start} to {end} are empty or outside 0 to {self.positions}")
        if chunk.spans and unsplit(chunk.spans, end) != (end, end):
            raise ValueError(f"a chunk can't end at {end}, inside a span whose tokens all see each other")
        if not (NO_SEAT + chunk.continues <= chunk.seat < self.seats):
            raise ValueError(f"seat {chunk.seat} is outside 0 to {self.seats - 1}")
        if not NO_ADAPTER <= chunk.adapter < self.adapters:
            raise ValueError(f"adapter slot {chunk.adapter} is outside 0 to {self.adapters - 1}")
        if not (chunk.continues and len(chunk.tokens) == 1 and chunk.tokens[0] == PICKED):
            _check_range("token id", chunk.tokens, self.vocab_size)
        if len(chunk.pages) != self.cache_groups:
            raise ValueError(f"a chunk needs {self.cache_groups} page tables, not {len(chunk.pages)}")
        if len(chunk.targets) > len(chunk.tokens) or not 0 <= chunk.target_top <= MAX_TOP_LOGPROBS:
            raise ValueError(f"a chunk has at most a target for each token, with at most {MAX_TOP_LOGPROBS} others")
        _check_range("target", chunk.targets, self.vocab_size)
        biased = chunk.sampling and chunk.sampling.logit_bias
        if self.guesses and (chunk.targets or chunk.banned or chunk.counts or chunk.drafts or chunk.rivals or biased):
            raise ValueError("a head's guesses can't be steered or scored by token id")
        if chunk.sampling is not None:
            self._check_sampling(chunk, chunk.sampling)
        if chunk.drafts:
            self._check_drafts(chunk)

    def _check_drafts(self, chunk: Chunk) -> None:
        if chunk.sampling is None or len(chunk.targets) + len(chunk.drafts) >= len(chunk.tokens):
            raise ValueError("drafts need sampling, and a token before them that has no target")
        if any(group.kind == "recurrent" for group in self._groups.values()):
            raise ValueError("recurrent state can't be taken back to before a wrong draft")
        for draft in chunk.drafts:
            _check_range("banned token", draft.banned, self.vocab_size)

    def _check_sampling(self, chunk: Chunk, sampling: Sampling) -> None:
        if not _in_range(sampling):
            raise ValueError(f"a setting is out of range in {sampling}")
        if sampling.logit_bias:
            tokens = biases_of(sampling)[0]
            _check_range("biased token", (int(tokens.min()), int(tokens.max())), self.vocab_size)
        _check_range("banned token", chunk.banned, self.vocab_size)
        _check_range("counted token", chunk.counts or (), self.vocab_size)
        if not 0 <= chunk.rivals < self.vocab_size:
            raise ValueError(f"the first rival, {chunk.rivals}, is outside 0 to {self.vocab_size - 1}")


def _check_range(what: str, numbers: Collection[int], count: int) -> None:
    for number in (min(numbers), max(numbers)) if numbers else ():
        if not 0 <= number < count:
            raise ValueError(f"{what} {number} is outside 0 to {count - 1}")


def _in_range(sampling: Sampling) -> bool:
    return (
        -(2**63) <= sampling.seed < 2**63
        and 0 <= sampling.choice < 2**63
        and 0 <= sampling.temperature < math.inf
        and sampling.top_k >= 0
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and 0 <= (sampling.top_logprobs or 0) <= MAX_TOP_LOGPROBS
        and 0 < sampling.repetition_penalty < math.inf
        and math.isfinite(sampling.frequency_penalty)
        and math.isfinite(sampling.presence_penalty)
        and (not sampling.logit_bias or bool(np.isfinite(biases_of(sampling)).all()))
    )
