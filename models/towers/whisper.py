"""Whisper's encoder: two convolutions over log-mel frames, and then attention among all of a window's positions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from greenroom.kernels.operations import Activation, Operations
from greenroom.messages.speech import FRAMES_PER_TIMESTAMP
from greenroom.models.cache import Cache
from greenroom.models.layers.linear import Matmul, Projection
from greenroom.models.layers.norms import LayerNorm
from greenroom.models.layers.protocols import sharing
from greenroom.models.layers.whisper import NORM_EPSILON, SelfAttention, closing_block
from greenroom.models.parts import Part
from greenroom.models.processors.whisper import read_window
from greenroom.models.towers.studio import Input, Studio
from greenroom.models.towers.tower import Encode, Piece
from greenroom.models.weights import Matrix, Weights

_TAPS = 3
_READ_FRAMES = 2 * _TAPS - 1  # What one position reads through both convolutions.


class WhisperTower:
    def __init__(
        self,
        weights: Weights,
        *,
        mel_bins: int,
        positions: int,
        width: int,
        inner: int,
        heads: int,
        layers: int,
        activation: Activation,
    ) -> None:
        self.scratch = Cache(getattr(torch, weights.precision))
        self._mel_bins = mel_bins
        self._first_convolution = _convolution(weights, "model.encoder.conv1", mel_bins, width)
        self._second_convolution = _convolution(weights, "model.encoder.conv2", width, width)
        table = Part("model.encoder.embed_positions.weight", (positions, width))
        self._positions = Matrix(weights, [table], width, least_bits=16)
        kv, self._blocks = self.scratch.keys_and_values(0, heads, width // heads), []
        for name in (f"model.encoder.layers.{layer}" for layer in range(layers)):
            attention = SelfAttention(weights, f"{name}.self_attn", kv)
            self._blocks.append(closing_block(weights, name, "self_attn", attention, width, inner, activation))
        self._norm = LayerNorm(weights, "model.encoder.layer_norm", width, NORM_EPSILON)

    def stage(self, studio: Studio) -> Encode:
        stretch = studio.record(self._issue, Input(_READ_FRAMES * self._mel_bins), Input(1))
        is_later = torch.arange(self._positions.rows).clamp(max=1).float()[:, None]

        def encode(pieces: Sequence[Piece]) -> list[Tensor]:
            encoded = stretch([self._frames(piece) for piece in pieces], [is_later] * len(pieces))
            return [pad(x, (0, 0, 0, piece.span.tokens - len(x))) for x, piece in zip(encoded, pieces, strict=True)]

        return encode

    def _frames(self, piece: Piece) -> Tensor:
        """For each position, the frames that it reads, side by side."""
        window = read_window(piece.arrays, piece.span.piece, self._positions.rows * FRAMES_PER_TIMESTAMP)
        padded = pad(torch.from_numpy(window), (0, 0, _READ_FRAMES // 2, _READ_FRAMES // 2 - 1))
        return padded.unfold(0, _READ_FRAMES, FRAMES_PER_TIMESTAMP).transpose(1, 2).flatten(1)

    def _issue(self, ops: Operations, frames: Tensor, is_later: Tensor) -> Tensor:
        """Each row computes all three outputs of the first convolution that it needs, so that it reads no other row."""
        taps = (frames.narrow(1, tap * self._mel_bins, _TAPS * self._mel_bins) for tap in range(_TAPS))
        before, *rest = (ops.activate(self._first_convolution(ops, tap), "gelu") for tap in taps)
        joined = ops.concatenate([ops.multiply(before, is_later), *rest])  # Before the first position is padding.
        hidden = ops.activate(self._second_convolution(ops, joined), "gelu")
        hidden = ops.add(hidden, ops.embed_positions(self._positions.packed))
        for block in self._blocks:
            hidden = block(ops, hidden, sharing(ops), last=False)
        return self._norm(ops, hidden)


def _convolution(weights: Weights, name: str, inputs: int, outputs: int) -> Matmul:
    matrix = Part(f"{name}.weight", (outputs, inputs, _TAPS), view=lambda stored: stored.transpose(1, 2))
    projection = Projection(matrix, Part(f"{name}.bias", (outputs,)))
    return Matmul(weights, [projection], _TAPS * inputs, bias=True, least_bits=16)
