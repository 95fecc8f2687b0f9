"""SigLIP's vision transformer, and the projection of its rows into a decoder's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.messages.media import Senses
from greenroom.models.cache import Cache
from greenroom.models.errors import ModelError
from greenroom.models.family import Traits
from greenroom.models.layers.attention import Attention, Projections
from greenroom.models.layers.decoder import Block
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.mlp import Mlp, find_activation
from greenroom.models.layers.norms import LayerNorm
from greenroom.models.layers.protocols import sharing
from greenroom.models.parts import Part
from greenroom.models.processors.processor import Arrays
from greenroom.models.processors.tiles import Tiling, tile_name
from greenroom.models.towers.studio import Input, Studio
from greenroom.models.towers.tower import Encode, Piece
from greenroom.models.weights import Matrix, Vector, Weights

_CHANNELS = 3


class Connector(NamedTuple):
    """Makes a token of each square of neighbouring patches."""

    merge: Callable[[Tensor], Tensor]  # On the host, from [token, patch, column] to [token, input].
    inputs: int
    project: Callable[[Operations, Tensor], Tensor]
    outputs: int


class SiglipTower:
    def __init__(self, weights: Weights, name: str, tiling: Tiling, connector: Connector) -> None:
        config = tiling.vision
        width, heads, side = config.hidden_size, config.num_attention_heads, config.patch_size
        if width % (2 * heads):
            raise ModelError(f"the vision tower's width of {width} doesn't make {heads} heads of an even size")
        if not tiling.side_tokens or config.side_patches % tiling.side_tokens:
            raise ModelError(f"a tile's {tiling.patches} patches can't be merged into {tiling.tokens} tokens")
        self.scratch = Cache(getattr(torch, weights.precision))
        kv = self.scratch.keys_and_values(0, heads, width // heads)

        def linear(prefix: str, *names: str, outputs: int = width, inputs: int = width) -> Linear:
            return Linear(weights, {f"{prefix}.{name}": outputs for name in names}, inputs, bias=True, least_bits=8)

        def norm(name: str) -> LayerNorm:
            return LayerNorm(weights, name, width, config.layer_norm_eps)

        def block(name: str) -> Block:
            qkv = linear(f"{name}.self_attn", "q_proj", "k_proj", "v_proj")
            attention = Attention(Projections(qkv, linear(f"{name}.self_attn", "out_proj")), kv, None)
            up = linear(name, "mlp.fc1", outputs=config.intermediate_size)
            down = linear(name, "mlp.fc2", inputs=config.intermediate_size)
            mlp = Mlp(up, find_activation(config.hidden_act), down)
            return Block(norm(f"{name}.layer_norm1"), attention, norm(f"{name}.layer_norm2"), mlp)

        kernel = Part(f"{name}.embeddings.patch_embedding.weight", (width, _CHANNELS, side, side))
        positions = Part(f"{name}.embeddings.position_embedding.weight", (tiling.patches, width))
        self._kernel = Matrix(weights, [kernel], _CHANNELS * side * side, least_bits=16)
        self._bias = Vector(weights, [Part(f"{name}.embeddings.patch_embedding.bias", (width,))])
        self._positions = Matrix(weights, [positions], width, least_bits=16)
        self._blocks = [block(f"{name}.encoder.layers.{layer}") for layer in range(config.num_hidden_layers)]
        self._norm = norm(f"{name}.post_layernorm")
        self._tiling, self._connector = tiling, connector

    @property
    def traits(self) -> Traits:
        tiling, token_bytes = self._tiling, self._connector.outputs * torch.float32.itemsize
        senses = Senses(("image",), tiling.patches, tiling.tokens, token_bytes)
        return Traits(whole_tokens=tiling.tokens if tiling.whole else 0, senses=senses)

    def stage(self, studio: Studio) -> Encode:
        see = studio.record(self._issue, Input(self._kernel.row_elements))
        project = studio.record(self._connector.project, Input(self._connector.inputs))

        def encode(pieces: Sequence[Piece]) -> list[Tensor]:
            seen = see([self._patches(arrays, span.piece) for span, arrays in pieces])
            return project([self._connector.merge(self._squares(rows)) for rows in seen])

        return encode

    def _issue(self, ops: Operations, patches: Tensor) -> Tensor:
        """Patches don't overlap, so their convolution is a matmul. No tile is padded, so none needs a mask."""
        shared = sharing(ops)
        hidden = ops.embed_positions(self._positions.packed)
        hidden = ops.matmul(patches, self._kernel.packed, self._bias.data, add_to=hidden)
        for block in self._blocks:
            hidden = block(ops, hidden, shared, last=False)
        return self._norm(ops, hidden)

    def _patches(self, arrays: Arrays, piece: int) -> Tensor:
        count, side = self._tiling.vision.side_patches, self._tiling.vision.patch_size
        pixels = arrays["levels"][arrays[tile_name(piece)][: count * side, : count * side], range(_CHANNELS)]
        patches = pixels.reshape(count, side, count, side, _CHANNELS).transpose(0, 2, 4, 1, 3)
        return torch.from_numpy(patches.reshape(count * count, -1))

    def _squares(self, rows: Tensor) -> Tensor:
        count = self._tiling.side_tokens
        side = self._tiling.vision.side_patches // count
        return rows.view(count, side, count, side, -1).transpose(1, 2).reshape(count * count, side * side, -1)
