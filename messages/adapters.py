"""LoRA adapters. Their weights never travel: the executor finds them in the store, by their digest."""

from greenroom.messages.base import Message, Value


class Adapter(Value, frozen=True):
    """What a name stood for when a request arrived."""

    name: str
    digest: str


class Place(Message, frozen=True):
    """Scheduler to executor: load this adapter into a slot that no lane uses. A slot has one outstanding at most."""

    id: str  # A request that waits for it, and so the suspect if loading it ends the executor.
    slot: int
    digest: str


class Placed(Message, frozen=True):
    """Executor to scheduler, in answer to a Place."""

    slot: int
    error: str | None = None
