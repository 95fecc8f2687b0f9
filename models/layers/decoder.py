"""The skeleton that every family hangs its layers on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.config import DecoderConfig
from greenroom.models.layers.linear import table
from greenroom.models.layers.protocols import Mixer, Norm, Residual, Shared
from greenroom.models.weights import Matrix, Weights


class Layer(Protocol):
    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        """The last one returns only the rows that are sampled."""


@dataclass
class MixerBlock:
    """A mixer that reads a norm of the hidden state, and adds to it."""

    mixer_norm: Norm
    mixer: Mixer

    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        hidden, mixed = self.mix(ops, hidden, shared, last=last)
        return self.mixer.output(ops, mixed, add_to=hidden)

    def mix(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> tuple[Tensor, Tensor]:
        mixed = self.mixer(ops, self.mixer_norm(ops, hidden), shared)
        if last:  # The cache is written, and nothing will read the other rows.
            return ops.keep_sampled(hidden), ops.keep_sampled(mixed)
        return hidden, mixed


@dataclass
class Block(MixerBlock):
    """Then an MLP that does the same."""

    mlp_norm: Norm
    mlp: Residual

    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        hidden = super().__call__(ops, hidden, shared, last=last)
        return self.mlp(ops, self.mlp_norm(ops, hidden), add_to=hidden)


class Decoder:
    """`block` builds a layer from its number. `positions` is a table of learned positions."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        block: Callable[[int], Layer],
        norm: Norm,
        *,
        embedding: str = "model.embed_tokens",
        embedding_scale: float = 1.0,
        positions: Matrix | None = None,
        softcap: float | None = None,
    ) -> None:
        self.vocab_size = config.vocab_size
        self.context_tokens = config.context_tokens
        self.short_rope_tokens = config.short_rope_tokens
        tied, shape = config.tie_word_embeddings, (config.vocab_size, config.hidden_size)
        self.embedding = table(weights, embedding, *shape, also_named="lm_head" if tied else None)
        self.embedding_scale = embedding_scale
        self.positions = positions
        self.blocks = [block(layer) for layer in range(config.num_hidden_layers)]
        self.norm = norm
        self.head = self.embedding if tied else table(weights, "lm_head", *shape)
        self.softcap = softcap

    def __call__(self, ops: Operations) -> None:
        self.tapped(ops, ())

    def tapped(self, ops: Operations, taps: Sequence[int]) -> list[Tensor]:
        """Issues the pass, and returns each token's input to these layers. One past the last means its output."""
        shared: Shared = cache(lambda source: source(ops))
        hidden, end, kept = self.embed(ops), len(self.blocks), {}
        for layer, block in enumerate(self.blocks):
            if layer in taps:
                kept[layer] = ops.concatenate([hidden])  # The block will add to it in place.
            hidden = block(ops, hidden, shared, last=layer == end - 1 and end not in taps)
        if end in taps:
            kept[end], hidden = hidden, ops.keep_sampled(hidden)
        ops.sample(self.norm(ops, hidden), self.head.packed, softcap=self.softcap)
        return [kept[layer] for layer in taps]

    def embed(self, ops: Operations) -> Tensor:
        hidden = ops.embed(self.embedding.packed, self.embedding_scale)
        return ops.add(hidden, ops.embed_positions(self.positions.packed)) if self.positions else hidden
