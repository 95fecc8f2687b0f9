"""Requests whose answer is one vector for the whole prompt: an embedding, or the scores of classes."""

from greenroom.messages.base import Value


class Passage(Value, frozen=True, tag=True):
    """A prompt to pool."""

    text: str | tuple[int, ...]
    pair: str | None = None


class Pooler(Value, frozen=True):
    """What a model that pools gives."""

    dimensions: int
