"""Whisper: a decoder that attends to a window of audio.

A prompt opens with a placeholder for each of the encoder's positions, and a few more to fill the last page. Computing
those only projects the tower's rows to the keys and values of cross attention. The decoder's own tokens follow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from msgspec import field
from torch import Tensor
from torch.nn.functional import pad

from greenroom.kernels.device import Launcher, Picks, Routines
from greenroom.kernels.operations import Operations
from greenroom.kernels.step import Chunk
from greenroom.messages.media import Senses
from greenroom.messages.model import PAGE_TOKENS, pages_for
from greenroom.models.cache import Cache, LaterKeysAndValues
from greenroom.models.config import Count, DecoderConfig, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Traits
from greenroom.models.layers.decoder import Block, Decoder, MixerBlock
from greenroom.models.layers.mlp import find_activation
from greenroom.models.layers.norms import LayerNorm
from greenroom.models.layers.perceiving import Inlet
from greenroom.models.layers.protocols import Shared
from greenroom.models.layers.whisper import NORM_EPSILON, CrossAttention, SelfAttention, closing_block
from greenroom.models.parts import Part
from greenroom.models.towers.tower import Encodings, Tower, encoded_rows
from greenroom.models.towers.whisper import WhisperTower
from greenroom.models.weights import Matrix, Weights


class WhisperConfig(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Count = 51_865
    hidden_size: Count = field(name="d_model", default=384)
    num_hidden_layers: SmallCount = field(name="decoder_layers", default=4)
    max_position_embeddings: Count = field(name="max_target_positions", default=448)
    tie_word_embeddings: bool = True
    decoder_attention_heads: Count = 6
    decoder_ffn_dim: Count = 1536
    encoder_layers: SmallCount = 4
    encoder_attention_heads: Count = 6
    encoder_ffn_dim: Count = 1536
    max_source_positions: Count = 1500
    num_mel_bins: SmallCount = 80
    activation_function: str = "gelu"

    @property
    def source_tokens(self) -> int:
        return pages_for(self.max_source_positions) * PAGE_TOKENS

    @property
    def context_tokens(self) -> int:
        return self.source_tokens + self.max_position_embeddings


@dataclass
class _Layer:
    opening: MixerBlock
    closing: Block

    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        return self.closing(ops, self.opening(ops, hidden, shared, last=False), shared, last=last)


class Whisper:
    short_rope_tokens: int | None = None

    def __init__(self, config: WhisperConfig, weights: Weights, cache: Cache) -> None:
        _check(config)
        share, width = weights.share, config.hidden_size
        if share.layout.pipeline > 1:
            raise ModelError("--pipeline-parallel-size is not supported for Whisper, whose layers all read the audio")
        heads, _ = share.heads(config.decoder_attention_heads, config.decoder_attention_heads)
        activation = find_activation(config.activation_function)
        self.vocab_size, self.context_tokens = config.vocab_size, config.context_tokens
        self._source_tokens = source_tokens = config.source_tokens
        senses = Senses(("audio",), config.max_source_positions, source_tokens, width * torch.float32.itemsize)
        self.traits = Traits("transcribe", senses=senses)
        self.tower: Tower = WhisperTower(
            weights,
            mel_bins=config.num_mel_bins,
            positions=config.max_source_positions,
            width=width,
            inner=config.encoder_ffn_dim,
            heads=config.encoder_attention_heads,
            layers=config.encoder_layers,
            activation=activation,
        )
        self._inlet = Inlet(width)
        self._crosses: list[CrossAttention] = []

        def block(layer: int) -> _Layer:
            name = f"model.decoder.layers.{layer}"
            own_kv = LaterKeysAndValues(cache, layer, heads, width // heads, source_tokens)
            audio_kv = cache.keys_and_values(layer, heads, width // heads, "cross", config.max_source_positions)
            norm = LayerNorm(weights, f"{name}.self_attn_layer_norm", width, NORM_EPSILON)
            opening = MixerBlock(norm, SelfAttention(weights, f"{name}.self_attn", own_kv))
            self._crosses.append(cross := CrossAttention(weights, f"{name}.encoder_attn", audio_kv))
            sizes = width, share.cut(config.decoder_ffn_dim, "MLP columns"), activation
            return _Layer(opening, closing_block(weights, name, "encoder_attn", cross, *sizes))

        table = Part(  # With a row for each placeholder, which nothing reads.
            "model.decoder.embed_positions.weight",
            (config.max_position_embeddings, width),
            view=lambda stored: pad(stored, (0, 0, source_tokens, 0)),
            rows=config.context_tokens,
        )
        positions = Matrix(weights, [table], width, least_bits=16)
        norm = LayerNorm(weights, "model.decoder.layer_norm", width, NORM_EPSILON)
        self._decoder = Decoder(
            config, weights, block, norm, embedding="model.decoder.embed_tokens", positions=positions
        )

    def stage(self, routines: Routines) -> Launcher:
        self._routines, source = routines, self._inlet(routines)
        for cross in self._crosses:
            cross.store(routines, source)
        self._listen = routines.cut(source)
        self._decoder(routines)
        self._write = routines.cut(source)
        return self

    def prepare(self) -> None:
        self._routines.prepare()

    def feed(self, chunks: Sequence[Chunk], encodings: Encodings) -> None:
        self._inlet.write(encoded_rows(self._audio_parts(chunks), encodings))

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        if audio := self._audio_parts(chunks):
            self._routines.begin(audio)
            self._listen()
        picks: Picks = [None] * len(chunks)
        if text := {index: self._text_part(x) for index, x in enumerate(chunks) if x.end > self._source_tokens}:
            self._routines.begin(list(text.values()))
            self._write()
            for index, pick in zip(text, self._routines.finish(), strict=True):
                picks[index] = pick
        elif audio:  # A step is answered only once its pages are written.
            self._routines.finish()
        return lambda: picks

    def _audio_parts(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        return [
            Chunk(x.tokens[: self._source_tokens - x.start], x.start, x.pages, None, adapter=x.adapter, spans=x.spans)
            for x in chunks
            if x.start < self._source_tokens
        ]

    def _text_part(self, chunk: Chunk) -> Chunk:
        if (skipped := self._source_tokens - chunk.start) < 0:
            return chunk
        tokens, targets = chunk.tokens[skipped:], chunk.targets[skipped:]
        # The audio took no seat, so the seat has none of its tables yet.
        return chunk._replace(tokens=tokens, start=self._source_tokens, targets=targets, continues=False)


def _check(config: WhisperConfig) -> None:
    for heads in (config.encoder_attention_heads, config.decoder_attention_heads):
        if config.hidden_size % (2 * heads):
            raise ModelError(f"a d_model of {config.hidden_size} can't be cut into {heads} heads of an even size")
    if config.max_position_embeddings > config.source_tokens:
        raise ModelError("config.json has more max_target_positions than max_source_positions, which is not supported")


WHISPER = Family(("WhisperForConditionalGeneration",), WhisperConfig, Whisper)
