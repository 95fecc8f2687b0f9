"""Keeps a draft model's KV up with the sequences that it drafts for.

It reads a sequence only when asked to draft, so a first token doesn't wait for it, and a busy server pays nothing.
By then the target may have shared the pages. The draft's part of a page is a function of the tokens up to there, and
the target never looks at it, so whoever needs it first fills it in. A stamp, the digest of those tokens, then says so
to every later sequence and executor, on whichever tier the page has been meanwhile.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

import torch

from greenroom.actors.executor.drafters.drafter import Ask
from greenroom.kernels.device import Picks
from greenroom.kernels.step import Chunk
from greenroom.messages.model import PAGE_TOKENS, pages_for
from greenroom.models.runner import Runner

_NO_STAMP = 0


@dataclass
class _Place:
    """How far the draft has got with one sequence."""

    read: int = 0  # Known tokens whose KV is written.
    guessed: list[int] = field(default_factory=list)  # Its own tokens, whose KV follows theirs.
    digests: list[int] = field(default_factory=list)  # One for each full page, as far as any was needed.
    stamped: int = 0  # Pages.

    def digests_to(self, tokens: Sequence[int], pages: int) -> list[int]:
        for page in range(len(self.digests), pages):
            words = array("q", [*self.digests[-1:], *tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]])
            self.digests.append(int.from_bytes(blake2b(words, digest_size=8).digest(), signed=True))
        return self.digests


class Reader:
    def __init__(self, draft: Runner, group: int) -> None:
        """`group` is the target's cache group whose pages hold the draft's KV."""
        self._draft = draft
        self._group = group
        self._stamps = draft.blueprint.cache.stamps.view(torch.int64)[:, 0]
        self._places: dict[str, _Place] = {}
        short_tokens = draft.info.short_rope_tokens  # One regime for all, so that the tokens alone decide the KV.
        self._regime = int(short_tokens is not None and draft.limits.positions > short_tokens)
        self.slack_tokens = min(PAGE_TOKENS, draft.limits.tokens)  # So many can go with the first pass of a draft.

    def catch_up(self, ask: Ask, end: int) -> None:
        """Comes to within `slack_tokens` of `end`. It must be called before each draft."""
        place = self._places.setdefault(ask.id, _Place())
        for guess, token in zip(place.guessed, ask.tokens[place.read :], strict=False):
            if guess != token:
                break
            place.read += 1
        place.read, place.guessed = min(place.read, len(ask.tokens) - 1), []
        if end - place.read > self.slack_tokens:
            self._skip_stamped(ask, place, (end - 1) // PAGE_TOKENS)
        while end - place.read > self.slack_tokens:
            stop = min(end - 1, place.read + self._draft.limits.tokens)
            self.run([(ask, self._chunk(ask, ask.tokens[place.read : stop], place.read))])

    def next_chunk(self, ask: Ask, drafted: Sequence[int]) -> Chunk:
        """What the draft has yet to compute of the sequence, and of the tokens that it has drafted so far."""
        if drafted:
            return self._chunk(ask, drafted[-1:], len(ask.tokens) + len(drafted) - 1)
        read = self._places[ask.id].read
        return self._chunk(ask, ask.tokens[read:], read)

    def run(self, work: Sequence[tuple[Ask, Chunk]]) -> Picks:
        # A page's last owner may have left a stamp, which must go before what it stands for does.
        entered = [
            page
            for _, chunk in work
            for page in chunk.pages[0][pages_for(chunk.start) : pages_for(chunk.start + len(chunk.tokens))]
        ]
        if entered:
            self._stamps[entered] = _NO_STAMP
        picks = [pick for chunks in self._passes([chunk for _, chunk in work]) for pick in self._draft.run(chunks)]
        for ask, chunk in work:
            place = self._places[ask.id]
            if chunk.start >= len(ask.tokens):
                place.guessed += chunk.tokens
            else:
                place.read = chunk.start + len(chunk.tokens)
                self._stamp(ask, place)
        return picks

    def forget(self, sequence_id: str) -> None:
        self._places.pop(sequence_id, None)

    def _chunk(self, ask: Ask, tokens: Sequence[int], start: int) -> Chunk:
        info = self._draft.info
        known = [token if token < info.vocab_size else 0 for token in tokens]  # The target's may be padded further.
        return Chunk(known, start, [ask.tables[self._group]] * len(info.cache_groups), None, regime=self._regime)

    def _passes(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
        passes: list[list[Chunk]] = []
        room_tokens = 0
        for chunk in chunks:
            if len(chunk.tokens) > room_tokens:
                passes.append([])
                room_tokens = self._draft.limits.tokens
            passes[-1].append(chunk)
            room_tokens -= len(chunk.tokens)
        return passes

    def _skip_stamped(self, ask: Ask, place: _Place, pages: int) -> None:
        first, digests = place.read // PAGE_TOKENS, place.digests_to(ask.tokens, pages)
        self._stamp(ask, place)
        for page, stamp in enumerate(self._stamps[list(ask.tables[self._group][first:pages])].tolist(), first):
            if stamp != digests[page]:
                break
            place.read, place.stamped = (page + 1) * PAGE_TOKENS, page + 1

    def _stamp(self, ask: Ask, place: _Place) -> None:
        first, end = place.stamped, place.read // PAGE_TOKENS
        if first < end:
            digests = self._stamps.new_tensor(place.digests_to(ask.tokens, end)[first:end])
            self._stamps[list(ask.tables[self._group][first:end])] = digests
            place.stamped = end
