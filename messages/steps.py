"""Between the scheduler and the executor. Only changes travel."""

from greenroom.messages.base import Message, Value
from greenroom.messages.sampling import Logprobs, Sampling

Pages = tuple[tuple[int, ...], ...]  # Page numbers, for each cache group.


class Join(Message, frozen=True):
    """Scheduler to executor, ahead of a sequence's first Run. `pages` hold the KV of `computed` tokens already."""

    id: str
    tokens: tuple[int, ...]
    computed: int
    pages: Pages
    sampling: Sampling
    stop_ids: tuple[int, ...] = ()


class Leave(Message, frozen=True):
    """Scheduler to executor: forget this sequence."""

    id: str


class Run(Value, frozen=True):
    """Compute `count` tokens from position `start`. If they end with the last one known, sample the next."""

    id: str
    start: int
    count: int
    new_pages: Pages = ()


class Step(Message, frozen=True):
    """Scheduler to executor: one forward pass. It may use tokens that the step before it has yet to sample."""

    number: int
    runs: tuple[Run, ...]


class Sample(Value, frozen=True):
    id: str
    token: int = -1
    logprobs: Logprobs | None = None
    error: str | None = None


class Sampled(Message, frozen=True):
    """Executor to scheduler: this step is done, and its KV is written."""

    step: int
    samples: tuple[Sample, ...]
