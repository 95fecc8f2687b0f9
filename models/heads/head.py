"""What a drafting head is, and how it is joined to its model.

A head's row at position p takes a *state*, which sums up the tokens up to p, and the token at p + 1. It guesses the
token at p + 2. The model supplies the states of tokens that it has computed, and the head makes up the later ones.
"""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.layers.decoder import Decoder
from greenroom.models.weights import Matrix, Vector, Weights, WholeCopy

METHOD_KEY = "drafts_by"  # What marks a config as a head's, once it is opened as one.


class Head(Protocol):
    taps: tuple[int, ...]  # The layers whose inputs it reads. One past the last stands for the last one's output.
    embedding: Matrix
    token_ids: Vector | None  # The model's id for each of its own, if it has a smaller vocabulary.

    def read(self, ops: Operations, tapped: Sequence[Tensor]) -> Tensor:
        """The end of the model's own pass, which makes a state for each token."""

    def __call__(self, ops: Operations, embedded: Tensor, states: Tensor) -> Tensor:
        """Issues the head's pass, and returns the state that goes with each of its guesses."""


class Tables:
    """The model's embedding and head, for a head that shares them. It runs on one rank, so it needs all their rows."""

    def __init__(self, model: Decoder, weights: Weights) -> None:
        self._model = model
        self._whole = cache(lambda table: table if table.cut.is_whole else WholeCopy(weights, table))

    def embedding(self) -> Matrix:
        return self._whole(self._model.embedding)

    def head(self) -> Matrix:
        return self._whole(self._model.head)


class Mounted:
    """A head as a `Model`. States go from one program to the next through its tensors, and never leave the device."""

    model_states: Tensor  # For each token of the model's last pass.
    given_states: Tensor  # For each token of the head's next pass. They are the caller's to set.
    guessed_states: Tensor  # For each pick of the head's last pass.

    def __init__(self, head: Head, model: Decoder) -> None:
        self._head, self._model = head, model
        self.vocab_size, self.context_tokens = model.vocab_size, model.context_tokens
        self.short_rope_tokens = model.short_rope_tokens
        self.taps = head.taps

    def issue_model(self, ops: Operations) -> None:
        """Takes the place of calling the model, and makes the same picks."""
        self.model_states = self._head.read(ops, self._model.tapped(ops, self.taps))

    def __call__(self, ops: Operations) -> None:
        embedded = ops.embed(self._head.embedding.packed)
        self.given_states = torch.zeros_like(embedded)
        self.guessed_states = self._head(ops, embedded, self.given_states)

    def token_ids(self) -> Sequence[int]:
        """What each of the head's picks stands for."""
        ids = self._head.token_ids
        return ids.data.long().tolist() if ids else range(self.vocab_size)
