"""What a model family gives the registry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from greenroom.kernels.operations import Operations
from greenroom.models.cache import Cache
from greenroom.models.config import DecoderConfig
from greenroom.models.weights import Weights

C = TypeVar("C", bound=DecoderConfig)


class Model(Protocol):
    vocab_size: int
    context_tokens: int
    short_rope_tokens: int | None

    def __call__(self, ops: Operations) -> None:
        """Issues one forward pass, from the embedding to the picks."""


@dataclass(frozen=True)
class Family(Generic[C]):
    architectures: tuple[str, ...]  # As config.json names them.
    config: type[C]
    build: Callable[[C, Weights, Cache], Model]
