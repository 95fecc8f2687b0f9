"""A request's way around the ring: gateway, tokenizer, gateway, scheduler, detokenizer, gateway."""

from typing import Literal

from greenroom.messages.adapters import Adapter
from greenroom.messages.base import Message, Value
from greenroom.messages.handoff import Source
from greenroom.messages.media import Span
from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.pages import Mark
from greenroom.messages.prompts import Prompt, Settings
from greenroom.messages.sampling import Sampling
from greenroom.messages.speech import Recording
from greenroom.messages.steps import Rules
from greenroom.messages.structure import Content, Piece, Reading

FinishReason = Literal["stop", "length"]


class Request(Message, frozen=True):
    """A protocol to the gateway's core, and on to the tokenizer: one answer is wanted. Seed and time are fixed."""

    id: str
    prompt: Prompt
    settings: Settings | None  # With none, the prompt is tokenized and nothing is generated.
    seed: int = 0
    choice: int = 0
    created_s: int = 0  # The time that chat templates see. A resumed request keeps it.
    arrived_ns: int = 0  # Its place in the queue.
    gateway: int = 0  # The epoch of the gateway that holds it.
    tenant: str = ""  # Stands for an API key. Tenants get equal shares.


class Stopping(Value, frozen=True):
    """Where an answer ends, and what of the ending its text shows."""

    max_tokens: int
    eos_ids: tuple[int, ...] = ()
    stop_ids: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special: bool = True
    min_tokens: int = 0  # No stop string ends an answer within these.

    def reason(self, token: int, output_tokens: int) -> FinishReason | None:
        """Whether the answer ends with this token, stop strings aside."""
        if token in self.eos_ids or token in self.stop_ids:
            return "stop"
        return "length" if output_tokens >= self.max_tokens else None


class Job(Value, frozen=True):
    """A request that the model can run, with every default filled in."""

    prompt_ids: tuple[int, ...]
    sampling: Sampling
    stopping: Stopping
    cache_salt: str = ""
    priority: int = 0
    rules: Rules = Rules()
    prompt_logprobs: int | None = None
    reading: Reading | None = None  # How to find reasoning and tool calls in the answer.
    adapter: Adapter | None = None
    marks: tuple[Mark, ...] = ()
    spans: tuple[Span, ...] = ()  # In order.
    reads_cache: bool = True
    recording: Recording | None = None  # For the gateway, if the prompt is a window of one.

    def written_tokens(self, cached_tokens: int, least_ttl_s: int = 0) -> int:
        """How much of the prompt, past what was cached, goes into pages that are marked for at least so long."""
        marked = max((mark.tokens for mark in self.marks if mark.ttl_s >= least_ttl_s), default=0)
        return max(0, marked - marked % PAGE_TOKENS - cached_tokens)


class Spelling(Value, frozen=True):
    """A prompt as the model sees it."""

    ids: tuple[int, ...]
    text: str
    pieces: tuple[bytes, ...]


class Encoded(Message, frozen=True):
    """Tokenizer to gateway, in answer to a Request. One with no settings gets a spelling and no job."""

    id: str
    job: Job | None
    spelling: Spelling | None = None


class Handover(Message, frozen=True):
    """Router to the ledger of one of several replicas: go on from here. With no job, an Encoded is all it wants."""

    id: str
    request: Request
    job: Job | None = None
    output_ids: tuple[int, ...] = ()
    text_length: int = 0
    lender: Source | None = None  # As the last Delta had it.


class Sequence(Message, frozen=True):
    """Gateway to scheduler: a request's whole state. A later attempt replaces an earlier one."""

    id: str
    attempt: int
    gateway: int
    arrived_ns: int
    job: Job
    output_ids: tuple[int, ...] = ()
    solo: bool = False  # Until its next token it runs in steps of its own, so that a crash has one suspect.
    tenant: str = ""
    lender: Source | None = None


class Cancel(Message, frozen=True):
    """Protocol to gateway, to scheduler, to detokenizer: forget this request."""

    id: str


class Begin(Message, frozen=True):
    """Scheduler to detokenizer, ahead of an attempt's first token."""

    id: str
    attempt: int
    gateway: int
    stopping: Stopping
    output_ids: tuple[int, ...] = ()
    reading: Reading | None = None


class Scored(Value, frozen=True):
    token: int
    data: bytes
    logprob: float


class Scoring(Value, frozen=True):
    """The logprobs at one position, with each token's bytes."""

    chosen: Scored
    rank: int
    top: tuple[Scored, ...] = ()

    def ranked(self, most_top: int | None = None) -> list[tuple[int, Scored]]:
        """The chosen token first, then the others among the likeliest, each with its rank."""
        others = [
            (rank, entry) for rank, entry in enumerate(self.top[:most_top], 1) if entry.token != self.chosen.token
        ]
        return [(self.rank, self.chosen), *others]


class Delta(Message, frozen=True):
    """Detokenizer to gateway, and on to the protocol: one token, and the text that it makes certain."""

    id: str
    attempt: int
    index: int
    token: int
    text_offset: int
    text: str
    held: int = 0  # How many characters before this token's own were still held back for a stop string.
    parsed: tuple[Piece, ...] | None = None  # None if the answer isn't parsed.
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    scoring: Scoring | None = None
    prompt_scorings: tuple[Scoring, ...] = ()  # On the first token only, for each token of the prompt but its first.
    cached_tokens: int = 0
    vector: bytes | None = None  # As in a Sample.
    lender: Source | None = None  # Set by the ledger of a replica that prefills.

    @property
    def pieces(self) -> tuple[Piece, ...]:
        """What the token adds to the answer's content, reasoning and tool calls."""
        if self.parsed is None:
            return (Content(self.text),) if self.text else ()
        return self.parsed


class Failed(Message, frozen=True):
    """Towards the protocol, from the actor that ends a request with an error."""

    id: str
    kind: Literal["invalid", "internal", "unavailable", "timeout"]
    reason: str
    param: str | None = None
    attempt: int = 0  # Set by the detokenizer. What the tokenizer says holds for every attempt.


class Census(Message, frozen=True):
    """`/metrics` to gateway, to scheduler and KV manager: how busy are you?"""

    gateway: int = 0


class DraftCounts(Value, frozen=True):
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: tuple[int, ...] = ()  # For each position in a draft.

    def add(self, drafts: tuple[tuple[int, int], ...]) -> "DraftCounts":
        """Takes those of a Sampled."""
        by_position = list(self.accepted_tokens)
        for _, accepted in drafts:
            by_position += [0] * (accepted - len(by_position))
            by_position[:accepted] = [count + 1 for count in by_position[:accepted]]
        drafted_tokens = self.drafted_tokens + sum(drafted for drafted, _ in drafts)
        return DraftCounts(self.drafts + len(drafts), drafted_tokens, tuple(by_position))


class Load(Message, frozen=True):
    """Scheduler to gateway, and on to `/metrics`, in answer to a Census."""

    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0
    computed_tokens: int = 0
    used_slots: int = 0
    running_adapters: tuple[str, ...] = ()
    waiting_adapters: tuple[str, ...] = ()
    drafts: DraftCounts = DraftCounts()
