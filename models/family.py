"""What a model family gives the registry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, runtime_checkable

from greenroom.kernels.device import Launcher, Routines
from greenroom.kernels.operations import Operations
from greenroom.models.cache import Cache
from greenroom.models.config import DecoderConfig
from greenroom.models.heads.head import Head
from greenroom.models.layers.decoder import Decoder
from greenroom.models.weights import Weights

C = TypeVar("C", bound=DecoderConfig)


class Model(Protocol):
    vocab_size: int
    context_tokens: int
    short_rope_tokens: int | None

    def __call__(self, ops: Operations) -> None:
        """Issues one forward pass, from the embedding to the picks."""


@runtime_checkable
class Guest(Protocol):
    """A model whose forward pass is code that isn't ours, and runs at every step. The fallback makes these."""

    vocab_size: int
    context_tokens: int
    short_rope_tokens: int | None
    software: str  # What shapes its arithmetic, beside our kernels.

    def stage(self, routines: Routines) -> Launcher:
        """Records the routines that its code will call."""


@dataclass(frozen=True)
class Family(Generic[C]):
    architectures: tuple[str, ...]  # As config.json names them.
    config: type[C]
    build: Callable[[C, Weights, Cache], Model]
    build_multi_token: Callable[[C, Weights, Cache, Decoder], Head] | None = None  # For the model that it built.
