"""The part of a pooling model that makes a hidden state for each token."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.step import Chunk
from greenroom.messages.pooling import Brief
from greenroom.models.layers.decoder import Decoder
from greenroom.models.pooling.recipe import Dense, Mode


class Trunk(Protocol):
    vocab_size: int
    context_tokens: int
    short_rope_tokens: int | None
    width: int
    causal: bool
    embedding_mode: Mode  # For a checkpoint that names none.
    classifying_mode: Mode

    def classifier(self, labels: int) -> list[Dense]: ...

    def states(self, ops: Operations, *, only_sampled: bool) -> Tensor: ...

    def feed(self, chunks: Sequence[Chunk]) -> None:
        """Called before every step, to write the activations that it is `given`."""


def brief_of(chunk: Chunk) -> Brief:
    """A chunk that only warms up has no span."""
    skipped_tokens, paired_tokens, dimensions, activates = chunk.spans[0].shape if chunk.spans else Brief()
    return Brief(skipped_tokens, paired_tokens, dimensions, bool(activates))


class DecoderTrunk:
    """Any family's decoder, without its head."""

    causal = True
    embedding_mode: Mode = "lasttoken"
    classifying_mode: Mode = "lasttoken"

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.vocab_size = decoder.vocab_size
        self.context_tokens = decoder.context_tokens
        self.short_rope_tokens = decoder.short_rope_tokens
        self.width = decoder.embedding.row_elements

    def classifier(self, labels: int) -> list[Dense]:
        return [Dense("score", labels, bias=False)]

    def states(self, ops: Operations, *, only_sampled: bool) -> Tensor:
        hidden, _ = self._decoder.run_layers(ops, only_sampled=only_sampled)
        return self._decoder.norm(ops, hidden)

    def feed(self, chunks: Sequence[Chunk]) -> None:
        pass
