"""BERT, RoBERTa and XLM-RoBERTa: learned positions and token types, and a norm after each residual."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import ClassVar, Literal

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.step import Chunk
from greenroom.models.cache import Cache
from greenroom.models.config import AttentionConfig, Count, Natural, Positive, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.layers.attention import Attention, Projections, keys_and_values, qkv_widths
from greenroom.models.layers.linear import Linear, look_up, table
from greenroom.models.layers.mlp import Mlp, find_activation
from greenroom.models.layers.norms import LayerNorm
from greenroom.models.layers.protocols import sharing
from greenroom.models.parts import Part
from greenroom.models.pooling.recipe import Dense, Mode
from greenroom.models.pooling.trunk import brief_of
from greenroom.models.weights import Matrix, Vector, Weights


class BertConfig(AttentionConfig, frozen=True, kw_only=True):
    refused = ("is_decoder", "add_cross_attention")
    root: ClassVar[str] = "bert"
    word_head: ClassVar[str] = "cls.predictions.decoder"  # A masked model may keep its tied embedding only here.
    class_head: ClassVar[tuple[str, str]] = ("bert.pooler.dense", "classifier")

    intermediate_size: Count
    max_position_embeddings: Count = 512
    type_vocab_size: SmallCount = 2
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: Literal["absolute"] | None = None

    @property
    def first_position(self) -> int:
        return 0

    @property
    def context_tokens(self) -> int:
        return self.max_position_embeddings - self.first_position


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    root = "roberta"
    word_head = "lm_head.decoder"
    class_head = ("classifier.dense", "classifier.out_proj")

    pad_token_id: Natural = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


ENCODERS = {"Bert": BertConfig, "Roberta": RobertaConfig, "XLMRoberta": RobertaConfig, "Camembert": RobertaConfig}


@dataclass
class _Block:
    attention: Attention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm

    def __call__(self, ops: Operations, hidden: Tensor, *, last: bool) -> Tensor:
        mixed = self.attention(ops, hidden, sharing(ops))
        if last:
            hidden, mixed = ops.keep_sampled(hidden), ops.keep_sampled(mixed)
        hidden = self.attention_norm(ops, self.attention.output(ops, mixed, add_to=hidden))
        return self.mlp_norm(ops, self.mlp(ops, hidden, add_to=hidden))


class Bert:
    """A prompt is computed in one step, and no layer's keys outlast it. So all the layers share one room."""

    causal = False
    short_rope_tokens: int | None = None
    embedding_mode: Mode = "mean"
    classifying_mode: Mode = "cls"

    _types_given: Tensor

    def __init__(self, config: BertConfig, weights: Weights, cache: Cache) -> None:
        if config.context_tokens < 1:
            raise ModelError(f"config.json leaves no position from {config.first_position} on")
        self._config = config
        self.vocab_size, self.context_tokens = config.vocab_size, config.context_tokens
        self.width = width = config.hidden_size
        linear, norm = partial(Linear, weights, bias=True), partial(LayerNorm, weights, epsilon=config.layer_norm_eps)
        room, widths = keys_and_values(config, cache, 0), qkv_widths(config, weights)
        inner = weights.share.cut(config.intermediate_size, "MLP columns")
        entries = weights.share.cut(config.vocab_size, "tokens")

        def block(name: str) -> _Block:
            names = (f"{name}.attention.self.{part}" for part in ("query", "key", "value"))
            qkv = linear(dict(zip(names, widths, strict=True)), width, least_bits=8)
            output = linear({f"{name}.attention.output.dense": width}, widths[0])
            up = linear({f"{name}.intermediate.dense": inner}, width)
            down = linear({f"{name}.output.dense": width}, inner)
            return _Block(
                Attention(Projections(qkv, output), room, rope=None),
                norm(f"{name}.attention.output.LayerNorm", width),
                Mlp(up, find_activation(config.hidden_act), down),
                norm(f"{name}.output.LayerNorm", width),
            )

        name = f"{config.root}.embeddings"
        positions = Part(
            f"{name}.position_embeddings.weight",
            (config.max_position_embeddings, width),
            view=lambda rows: rows[config.first_position :],
            rows=config.context_tokens,
        )
        self._words = table(weights, f"{name}.word_embeddings", entries, width, also_named=config.word_head)
        self._positions = Matrix(weights, [positions], width, least_bits=16)
        self._types = Vector(weights, [Part(f"{name}.token_type_embeddings.weight", (config.type_vocab_size, width))])
        self._norm = norm(f"{name}.LayerNorm", width)
        self._blocks = [block(f"{config.root}.encoder.layer.{layer}") for layer in range(config.num_hidden_layers)]

    def classifier(self, labels: int) -> list[Dense]:
        inner, outer = self._config.class_head
        return [Dense(inner, self.width, "tanh"), Dense(outer, labels)]

    def states(self, ops: Operations, *, only_sampled: bool) -> Tensor:
        self._types_given = ops.given(self.width)
        hidden = ops.add(look_up(ops, self._words), self._types_given)
        hidden = self._norm(ops, ops.add(hidden, ops.embed_positions(self._positions.packed)))
        for block in self._blocks:
            hidden = block(ops, hidden, last=only_sampled and block is self._blocks[-1])
        return hidden

    def feed(self, chunks: Sequence[Chunk]) -> None:
        types, ends = self._types.data.view(-1, self.width), list(accumulate(len(chunk.tokens) for chunk in chunks))
        self._types_given[: ends[-1]] = types[0]
        for chunk, end in zip(chunks, ends, strict=True):
            if len(types) > 1 and (paired_tokens := brief_of(chunk).paired_tokens):
                self._types_given[end - paired_tokens : end] = types[1]
