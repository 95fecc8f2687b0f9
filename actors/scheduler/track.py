"""What the scheduler knows of one sequence."""

from enum import StrEnum
from typing import Self

import msgspec

from greenroom.messages.media import Span
from greenroom.messages.model import PAGE_TOKENS, ModelInfo, pages_for
from greenroom.messages.requests import Sequence
from greenroom.messages.steps import Pages, Terms


class Stage(StrEnum):
    WAITING = "waiting"  # In the lobby or the queue, holding nothing.
    MATCHING = "matching"  # Admitted. The KV manager is looking for its prefix.
    LOADING = "loading"  # It has its pages, and its adapter is on its way to the executor.
    READY = "ready"  # It has its pages, but the executor doesn't know it.
    JOINED = "joined"  # The executor knows it.
    PAUSED = "paused"  # The executor knows it, but can't sample for it yet.


_MOVES = {
    Stage.WAITING: {Stage.MATCHING},
    Stage.MATCHING: {Stage.LOADING, Stage.READY, Stage.WAITING},
    Stage.LOADING: {Stage.READY, Stage.WAITING},
    Stage.READY: {Stage.JOINED, Stage.LOADING, Stage.READY, Stage.WAITING},
    Stage.JOINED: {Stage.PAUSED, Stage.LOADING, Stage.READY, Stage.WAITING},
    Stage.PAUSED: {Stage.JOINED, Stage.LOADING, Stage.READY, Stage.WAITING},
}


class Track(msgspec.Struct, eq=False):
    """What every step reads is kept in fields, and not worked out each time."""

    sequence: Sequence
    id: str
    rank: float  # Lowest first, among its tenant's.
    tokens: list[int]  # The prompt and the output so far.
    limit: int  # The most tokens that it can ever compute. The last one sampled needs no KV.
    stop_ids: tuple[int, ...]
    tables: list[list[int]]  # Its pages, for each cache group.
    solo: bool
    regime: int
    digest: str  # Its adapter's. Empty for the base model.
    spans: tuple[Span, ...]
    spans_end: int  # From here on it is plain text.
    slot: int = 0  # Its adapter's, once it has left the lobby.
    stage: Stage = Stage.WAITING
    admission: int = 0
    first_admission: int = 0
    first_step: int = 0  # Set while it is JOINED. Earlier steps ran for an earlier admission or attempt.
    picking_step: int = 0  # The last one that was planned to sample for it.
    computed: int = 0  # Tokens whose KV the executor has acknowledged.
    planned: int = 0  # The same, once the steps in flight are done.
    gap: int = 0  # Tokens that a step could compute now. Prefill and decode differ only in this number.
    pages_due: int = 0  # How many more each table needs for the tokens known, and then one.
    cached_tokens: int = 0
    stops: tuple[int, ...] = ()  # Where the KV manager would have its runs end.
    preempted: bool = False

    @classmethod
    def of(cls, sequence: Sequence, rank: float, model: ModelInfo) -> Self:
        job = sequence.job
        limit = len(job.prompt_ids) + job.stopping.max_tokens - 1
        return cls(
            sequence,
            sequence.id,
            rank,
            tokens=[*job.prompt_ids, *sequence.output_ids],
            limit=limit,
            stop_ids=job.stopping.eos_ids + job.stopping.stop_ids,
            tables=[[] for _ in model.cache_groups],
            solo=sequence.solo,
            regime=int(model.short_rope_tokens is not None and limit > model.short_rope_tokens),
            digest=job.adapter.digest if job.adapter else "",
            spans=job.spans,
            spans_end=job.spans[-1].end if job.spans else 0,
        )

    @property
    def seniority(self) -> tuple[bool, int]:
        """Lowest keeps its pages longest."""
        return not self.sequence.solo, self.first_admission

    @property
    def on_executor(self) -> bool:
        return self.stage in (Stage.JOINED, Stage.PAUSED)

    @property
    def terms(self) -> Terms:
        job = self.sequence.job
        prompt_logprobs = None if self.produced else job.prompt_logprobs  # They go out with the first token.
        slot = self.slot if self.digest else None
        picking = job.sampling, len(job.prompt_ids), self.stop_ids, job.rules, prompt_logprobs
        return Terms(*picking, self.regime, slot, self.limit, self.spans)

    @property
    def produced(self) -> int:
        return len(self.tokens) - len(self.sequence.job.prompt_ids)

    @property
    def pages(self) -> int:
        return len(self.tables[0])

    @property
    def full_pages(self) -> int:
        """The leading entries of each table that the KV manager knows as this sequence's. The rest are leased."""
        return self.computed // PAGE_TOKENS

    @property
    def is_at_page_end(self) -> bool:
        """Whether it is a stream that will need a page in this step or the next."""
        return self.gap == 1 and self.pages_due > 0 and self.planned + 2 > self.pages * PAGE_TOKENS

    def page_range(self, start: int, stop: int) -> Pages:
        return tuple([tuple(table[start:stop]) for table in self.tables])

    def count_pages_due(self) -> None:
        pages = self.pages
        self.pages_due = pages_for(min(max(len(self.tokens), pages * PAGE_TOKENS) + 1, self.limit)) - pages

    def gain_a_token(self) -> None:
        """The executor has computed one that no run was planned for, so the run in flight is for the one after."""
        self.planned += 1
        self.gap = int(self.planned < self.limit)

    def move(self, stage: Stage, first_step: int = 0) -> None:
        """Whatever the steps in flight were to do for it no longer counts."""
        assert stage in _MOVES[self.stage], f"a sequence can't go from {self.stage} to {stage}"
        self.stage, self.first_step, self.planned = stage, first_step, self.computed
        self.gap = len(self.tokens) - self.computed if stage in (Stage.READY, Stage.JOINED) else 0
        self.count_pages_due()
