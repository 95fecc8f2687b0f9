"""Qwen3-VL's tower, for pieces of any shape. It gives a row from its last layer, and beside it some from earlier."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from greenroom.kernels.operations import Activation, Operations
from greenroom.messages.media import Senses
from greenroom.models.cache import Cache
from greenroom.models.errors import ModelError
from greenroom.models.layers.attention import Attention, Projections
from greenroom.models.layers.decoder import Block
from greenroom.models.layers.linear import Linear, Matmul, Projection
from greenroom.models.layers.mlp import Mlp, find_activation
from greenroom.models.layers.mrope import Angles
from greenroom.models.layers.norms import LayerNorm
from greenroom.models.parts import Part
from greenroom.models.processors.qwen3_vl import MAX_PIECE_TOKENS, VisionConfig, piece_name
from greenroom.models.rope import plain_rope
from greenroom.models.towers.studio import Input, Studio
from greenroom.models.towers.tower import Encode, Piece
from greenroom.models.weights import Vector, Weights

_CHANNELS = 3
_EPSILON = 1e-6


class _Patches(NamedTuple):
    """What the layers take, with a row for each patch."""

    pixels: Tensor
    places: Tensor
    angles: Tensor


class Qwen3VlTower:
    def __init__(self, config: VisionConfig, weights: Weights, name: str, *, outputs: int) -> None:
        width, heads, taps = config.hidden_size, config.num_heads, config.deepstack_visual_indexes
        if width % (4 * heads):
            raise ModelError(f"the vision tower's width of {width} doesn't make {heads} heads of a multiple of 4")
        if list(taps) != sorted(set(taps) & set(range(config.depth))):
            raise ModelError(f"deepstack_visual_indexes must rise, and stay below the tower's depth of {config.depth}")
        self._config, self._head_size = config, width // heads
        self.scratch = Cache(getattr(torch, weights.precision))
        kv = self.scratch.keys_and_values(0, heads, self._head_size)
        rope = plain_rope(config.rope_theta, self._head_size // 2)  # Half of a head turns by row, and half by column.
        self._angles = Angles(rope)

        def linear(part: str, inputs: int, *widths: int) -> Linear:
            return Linear(weights, {f"{name}.{part}": sum(widths)}, inputs, bias=True, least_bits=8, widths=widths)

        def norm(part: str, width: int) -> LayerNorm:
            return LayerNorm(weights, f"{name}.{part}", width, _EPSILON)

        def mlp(part: str, activation: Activation, inputs: int, inner: int, outputs: int) -> Mlp:
            up, down = linear(f"{part}.linear_fc1", inputs, inner), linear(f"{part}.linear_fc2", inner, outputs)
            return Mlp(up, activation, down)

        def block(part: str) -> Block:
            qkv = linear(f"{part}.attn.qkv", width, *[width] * 3)
            attention = Attention(Projections(qkv, linear(f"{part}.attn.proj", width, width)), kv, rope)
            layer_mlp = mlp(f"{part}.mlp", find_activation(config.hidden_act), width, config.intermediate_size, width)
            return Block(norm(f"{part}.norm1", width), attention, norm(f"{part}.norm2", width), layer_mlp)

        kernel = _CHANNELS, config.temporal_patch_size, config.patch_size, config.patch_size
        weight, bias = f"{name}.patch_embed.proj.weight", f"{name}.patch_embed.proj.bias"
        convolution = Projection(Part(weight, (width, *kernel)), Part(bias, (width,)))
        self._embed = Matmul(weights, [convolution], math.prod(kernel), bias=True, least_bits=16)
        self._places = Vector(weights, [Part(f"{name}.pos_embed.weight", (config.num_position_embeddings, width))])
        self._blocks = [block(f"blocks.{layer}") for layer in range(config.depth)]

        merged, early = width * config.token_patches, [f"deepstack_merger_list.{tap}" for tap in range(len(taps))]
        self._norm = norm("merger.norm", width)
        self._merger = mlp("merger", "gelu", merged, merged, outputs)
        self._early = [(norm(f"{part}.norm", merged), mlp(part, "gelu", merged, merged, outputs)) for part in early]
        token_bytes = (1 + len(taps)) * outputs * torch.float32.itemsize
        self.senses = Senses(("image", "video"), MAX_PIECE_TOKENS * config.token_patches, MAX_PIECE_TOKENS, token_bytes)

    def stage(self, studio: Studio) -> Encode:
        width = self._config.hidden_size
        merged, layers = width * self._config.token_patches, 1 + len(self._early)
        inputs = Input(self._embed.matrix.row_elements), Input(width), Input(self._head_size, exact=True)
        see, merge = studio.record(self._see, *inputs), studio.record(self._merge, *[Input(merged)] * layers)

        def encode(pieces: Sequence[Piece]) -> list[Tensor]:
            seen = see(*zip(*map(self._patches, pieces), strict=True))
            return merge(*([x.narrow(1, n * width, width).reshape(-1, merged) for x in seen] for n in range(layers)))

        return encode

    def _see(self, ops: Operations, pixels: Tensor, places: Tensor, angles: Tensor) -> Tensor:
        hidden, tapped = ops.add(self._embed(ops, pixels), places), []
        for layer, block in enumerate(self._blocks):
            hidden = block(ops, hidden, lambda rope: angles, last=False)
            if layer in self._config.deepstack_visual_indexes:
                tapped.append(ops.concatenate([hidden]))  # The next block will add to it in place.
        return ops.concatenate([self._norm(ops, hidden), *tapped])

    def _merge(self, ops: Operations, last: Tensor, *tapped: Tensor) -> Tensor:
        """Each row is a token's patches, side by side."""
        early = [merger(ops, norm(ops, x)) for (norm, merger), x in zip(self._early, tapped, strict=True)]
        return ops.concatenate([self._merger(ops, last), *early])

    def _patches(self, piece: Piece) -> _Patches:
        (span, arrays), config = piece, self._config
        stored = arrays[piece_name(span.piece)]
        pixels = arrays["levels"][stored, np.arange(_CHANNELS)[:, None, None]]
        pixels = pixels.repeat(config.temporal_patch_size // stored.shape[2], axis=2)

        merge = config.spatial_merge_size
        token_row, token_column, row, column = np.indices((*span.shape, merge, merge)).reshape(4, -1)
        cells = np.stack([token_row * merge + row, token_column * merge + column], axis=1)
        side = math.isqrt(config.num_position_embeddings)
        places = self._places.data.view(-1, config.hidden_size)[: side * side].view(side, side, -1)
        for axis, tokens in enumerate(span.shape):
            places = _stretched(places, axis, tokens * merge)
        # From the row's cosines and sines and then the column's, to both cosines and then both sines.
        angles = self._angles.at(cells).reshape(len(cells), 2, 2, -1).swapaxes(1, 2)
        return _Patches(_rows(pixels), places[tuple(torch.from_numpy(cells).T)], _rows(angles))


def _rows(array: NDArray[np.float32]) -> Tensor:
    return torch.from_numpy(array.reshape(len(array), -1))


def _stretched(grid: Tensor, axis: int, length: int) -> Tensor:
    """Linear interpolation that keeps both ends. Each step is rounded alone, so no bit depends on the threads."""
    last = grid.shape[axis] - 1
    places = torch.arange(length, dtype=torch.float32, device=grid.device) * last / max(length - 1, 1)
    before, shares = places.long(), places.frac().view(-1, *[1] * (grid.dim() - 1 - axis))
    after = (before + 1).clamp(max=last)
    return grid.index_select(axis, before) * (1 - shares) + grid.index_select(axis, after) * shares
