"""Checks a step before it runs, since the kernels check nothing."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from greenroom.kernels.step import INT32_MAX, NO_ADAPTER, NO_SEAT, PICKED, Chunk, biases_of
from greenroom.messages.media import unsplit
from greenroom.messages.model import PAGE_TOKENS, CacheKind, first_visible, pages_for
from greenroom.messages.sampling import MAX_TOP_LOGPROBS, Sampling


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
    """What a step must stay within. Recording an operation narrows them."""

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
