"""What a model family gives the registry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from greenroom.kernels.device import Launcher, Routines
from greenroom.kernels.operations import Operations
from greenroom.messages.media import Senses
from greenroom.messages.model import Task
from greenroom.messages.pooling import Pooler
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
class Stager(Protocol):
    """A model whose forward pass has code on the host, which runs at every step."""

    vocab_size: int
    context_tokens: int
    short_rope_tokens: int | None

    def stage(self, routines: Routines) -> Launcher:
        """Records the routines that its code will call."""


@runtime_checkable
class Guest(Stager, Protocol):
    """One whose code isn't ours. The fallback makes these."""

    software: str  # What shapes its arithmetic, beside our kernels.


class Traits(NamedTuple):
    """Fields of `ModelInfo`. A model that does anything but continue text has these as its `traits`."""

    task: Task = "generate"
    whole_tokens: int = 0
    senses: Senses | None = None
    pooler: Pooler | None = None


@dataclass(frozen=True)
class Family(Generic[C]):
    architectures: tuple[str, ...]  # As config.json names them.
    config: type[C]
    build: Callable[[C, Weights, Cache], Model | Stager]
    build_multi_token: Callable[[C, Weights, Cache, Decoder], Head] | None = None  # For the model that it built.
