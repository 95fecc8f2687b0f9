"""A multi-token-prediction layer: one more block of a model's own kind, which shares its embedding and its head."""

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.config import parse_config
from greenroom.models.heads.head import METHOD_KEY, Tables
from greenroom.models.layers.decoder import Decoder, Layer
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.protocols import Norm, sharing
from greenroom.models.weights import Vector


@dataclass
class MultiTokenLayer:
    """Its states have been through a final norm: the model's, or its own."""

    model: Decoder
    tables: Tables
    token_norm: Norm
    state_norm: Norm
    merge: Linear
    block: Layer
    norm: Norm

    def __post_init__(self) -> None:
        self.taps: tuple[int, ...] = (len(self.model.blocks),)
        self.embedding, self._head = self.tables.embedding(), self.tables.head()
        self.token_ids: Vector | None = None

    def read(self, ops: Operations, tapped: Sequence[Tensor]) -> Tensor:
        return self.model.norm(ops, *tapped)

    def __call__(self, ops: Operations, embedded: Tensor, states: Tensor) -> Tensor:
        both = ops.concatenate([self.token_norm(ops, embedded), self.state_norm(ops, states)])
        hidden = self.norm(ops, self.block(ops, self.merge(ops, both), sharing(ops), last=True))
        ops.guess(hidden, self._head.packed)
        return hidden


def marked(config_json: bytes, tensors: Container[str]) -> bytes:
    """A model's config, as that of its multi-token layer."""
    return json.dumps(parse_config(config_json, dict[str, Any]) | {METHOD_KEY: "mtp"}).encode()
