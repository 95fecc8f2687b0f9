"""The skeleton that every family hangs its layers on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.config import DecoderConfig
from greenroom.models.layers.linear import look_up, table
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


class Baggage(NamedTuple):
    """What layers ask `Shared` for, but only the first stage can make. It is passed on with the hidden state."""

    source: Callable[[Operations], Tensor]
    width: int
    layers: int  # How many of the first layers may want it.


class Decoder:
    """`block` builds a layer from its number. `positions` is a table of learned positions.

    The last `together` layers can't be on different stages of a pipeline.
    """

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
        together: int = 1,
    ) -> None:
        self.vocab_size = config.vocab_size
        self.context_tokens = config.context_tokens
        self.short_rope_tokens = config.short_rope_tokens
        self.share = share = weights.share
        self.own_layers = share.layers(config.num_hidden_layers, together)
        tied, shape = config.tie_word_embeddings, (share.cut(config.vocab_size, "tokens"), config.hidden_size)
        with share.holding(share.is_first or (tied and share.is_last)):
            self.embedding = table(weights, embedding, *shape, also_named="lm_head" if tied else None)
        self.embedding_scale = embedding_scale
        self.positions = positions
        self.blocks: list[Layer] = []
        for layer in range(config.num_hidden_layers):
            with share.holding(layer in self.own_layers):
                self.blocks.append(block(layer))
        self.norm = norm
        with share.holding(share.is_last):
            self.head = self.embedding if tied else table(weights, "lm_head", *shape)
        self.softcap = softcap
        self.baggage: list[Baggage] = []

    def __call__(self, ops: Operations) -> None:
        self.tapped(ops, ())

    def tapped(self, ops: Operations, taps: Sequence[int]) -> list[Tensor]:
        """Issues the pass, and returns each token's input to these layers. One past the last means its output."""
        end = len(self.blocks)
        hidden, kept = self.run_layers(ops, taps, only_sampled=end not in taps)
        if end in taps:
            kept[end], hidden = hidden, ops.keep_sampled(hidden)
        if self.share.is_last:
            ops.ranks.sample(self.norm(ops, hidden), self.head.packed, self.head.cut.widths, softcap=self.softcap)
        return [kept[layer] for layer in taps]

    def run_layers(
        self, ops: Operations, taps: Sequence[int] = (), *, only_sampled: bool
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """This stage's, whose output goes to any next stage. Returns that, and the inputs of the layers in `taps`."""
        layers, kept = self.own_layers, {}
        hidden = self.embed(ops) if self.share.is_first else ops.ranks.receive(self.embedding.row_elements)
        received = {x.source: ops.ranks.receive(x.width) for x in self.baggage if 0 < layers.start < x.layers}
        shared: Shared = cache(lambda source: received[source] if source in received else source(ops))
        for layer in layers:
            if layer in taps:
                kept[layer] = ops.concatenate([hidden])  # The block will add to it in place.
            hidden = self.blocks[layer](ops, hidden, shared, last=only_sampled and layer == len(self.blocks) - 1)
        if not self.share.is_last:
            for x in hidden, *(shared(x.source) for x in self.baggage if layers.stop < x.layers):
                ops.ranks.send(x)
        return hidden, kept

    def embed(self, ops: Operations) -> Tensor:
        hidden = look_up(ops, self.embedding, self.embedding_scale)
        return ops.add(hidden, ops.embed_positions(self.positions.packed)) if self.positions else hidden
