"""Between the scheduler and the executor, and on to the detokenizer. Only changes travel."""

from greenroom.messages.base import Message, Value
from greenroom.messages.media import Span
from greenroom.messages.sampling import Logprobs, Sampling

Pages = tuple[tuple[int, ...], ...]  # Entries of a table, for each cache group.


class Grammar(Value, frozen=True):
    source: str  # As llguidance takes it.
    eos_ids: tuple[int, ...]  # What may follow once it is complete.


class Timestamps(Value, frozen=True):
    """The answer is segments of text, each between two times. Time never goes back."""

    first_id: int  # That of time 0. Every later id is a later time.
    stop_id: int  # One past the last.
    text_stop_id: int  # The ids below it are text.
    latest_opening_id: int


class Rules(Value, frozen=True):
    """Which tokens may come next, given the answer so far."""

    grammar: Grammar | None = None
    allowed_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0  # No stop id is sampled before so many.
    bad_openings: tuple[int, ...] = ()  # None of them may be the first token.
    timestamps: Timestamps | None = None  # It takes the place of a grammar and of `allowed_ids`.


class Terms(Value, frozen=True):
    """What the executor needs of a job."""

    sampling: Sampling
    prompt_tokens: int
    stop_ids: tuple[int, ...] = ()
    rules: Rules = Rules()
    prompt_logprobs: int | None = None
    regime: int = 0  # Which of the model's RoPE frequencies it runs with.
    adapter: int | None = None  # The slot that holds it.
    limit: int = 0  # The most tokens that it can ever compute.
    spans: tuple[Span, ...] = ()


class Join(Message, frozen=True):
    """Scheduler to executor, ahead of a sequence's first Run. `pages` hold the KV of `computed` tokens already."""

    id: str
    tokens: tuple[int, ...]
    computed: int
    pages: Pages
    terms: Terms


class Leave(Message, frozen=True):
    """Scheduler to executor: forget this sequence."""

    id: str


class Run(Value, frozen=True):
    """Compute `count` tokens from position `start`. If they end with the last one known, sample the next.

    Accepted drafts may have taken a stream past `start` since this was planned. It then goes on from where it is.
    """

    id: str
    start: int
    count: int
    new_pages: Pages = ()


class Step(Message, frozen=True):
    """Scheduler to executor: one forward pass. It may use tokens that a step in flight has yet to sample."""

    number: int
    runs: tuple[Run, ...]
    solo: bool = False  # It tries a suspect of a crash, so the executor may work on nothing else meanwhile.


class Collect(Message, frozen=True):
    """Scheduler to an executor that overlaps: no step follows the last one yet, so answer that one now."""


class Sample(Value, frozen=True):
    id: str
    token: int = -1
    logprobs: Logprobs | None = None
    error: str | None = None
    dead_end: bool = False  # The error is the request's own: its rules leave no token.
    paused: bool = False  # Its grammar isn't ready, so the run's last token was left out. A Resume will follow.
    vector: bytes | None = None  # A model that pools gives these float32s, with the token 0.


class Scores(Message, frozen=True):
    """Executor to scheduler, to detokenizer: the logprobs of the prompt's tokens after position `start`."""

    id: str
    start: int
    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]


class Sampled(Message, frozen=True):
    """Executor to scheduler: this step is done, and its KV is written."""

    step: int
    samples: tuple[Sample, ...]
    scores: tuple[Scores, ...] = ()
    further: tuple[Sample, ...] = ()  # For each accepted draft token, whose KV is written too, the sample after it.
    drafts: tuple[tuple[int, int], ...] = ()  # For each draft, how many tokens it had and how many were accepted.


class CacheHit(Value, frozen=True):
    id: str
    tokens: int


class Tokens(Message, frozen=True):
    """Scheduler to detokenizer: those of a step's samples that extend a sequence."""

    samples: tuple[Sample, ...]
    hits: tuple[CacheHit, ...] = ()  # For the sequences that have just started from a cached prefix.


class Resume(Message, frozen=True):
    """Executor to scheduler: a paused sequence can go on."""

    id: str
