"""A trunk and a recipe, as a model whose picks are vectors."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.device import Launcher, Picks, Routine, Routines
from greenroom.kernels.operations import Operations
from greenroom.kernels.step import NOT_FINITE, Chunk, Pick
from greenroom.messages.pooling import Brief, Pooler
from greenroom.models.cache import Cache
from greenroom.models.errors import ModelError
from greenroom.models.family import Traits
from greenroom.models.layers.linear import Linear
from greenroom.models.pooling.recipe import DenseActivation, Recipe
from greenroom.models.pooling.trunk import Trunk, brief_of
from greenroom.models.pooling.vectors import Floats, activated, normalized, pool
from greenroom.models.weights import Weights


class Pooled:
    """Where one token's state is all that is pooled, the last layer computes no other, and the host adds nothing up.

    A causal model's last token needs only the cache, so such a prompt is chunked and matched like any other. Every
    other prompt is a whole span, since states that are spread over several steps wouldn't outlive an executor.
    """

    def __init__(self, trunk: Trunk, recipe: Recipe, weights: Weights, cache: Cache) -> None:
        self.vocab_size, self.short_rope_tokens = trunk.vocab_size, trunk.short_rope_tokens
        self.context_tokens = min(trunk.context_tokens, recipe.most_tokens or trunk.context_tokens)
        self._trunk, self._recipe, self._is_last = trunk, recipe, weights.share.is_last
        self._modes = recipe.modes or (trunk.classifying_mode if recipe.labels else trunk.embedding_mode,)
        self._keeps_first = self._modes == ("cls",) and recipe.pools_prompt
        self._keeps_last = self._modes == ("lasttoken",)
        is_whole = not (trunk.causal and self._keeps_last)
        if is_whole and any(room.kind == "recurrent" for room in cache.rooms):
            raise ModelError(f"a model with recurrent layers can pool by lasttoken, not {', '.join(self._modes)}")
        width = len(self._modes) * trunk.width
        self._layers: list[tuple[Linear, DenseActivation]] = []
        for dense in trunk.classifier(len(recipe.labels)) if recipe.labels else recipe.layers:
            linear = Linear(weights, {dense.name: dense.outputs}, width, bias=dense.bias, least_bits=16)
            self._layers.append((linear, dense.activation))
            width = dense.outputs
        pooler = Pooler(
            dimensions=min(width, recipe.dimensions or width),
            labels=recipe.labels,
            activates=recipe.normalizes or bool(recipe.labels),
            prompts=tuple(recipe.prompts.items()),
            default_prompt=recipe.default_prompt,
            pools_prompt=recipe.pools_prompt,
            lowers_case=recipe.lowers_case,
            pad_id=recipe.pad_id if trunk.causal else None,
        )
        self.traits = Traits("classify" if recipe.labels else "embed", self.context_tokens * is_whole, pooler=pooler)

    def stage(self, routines: Routines) -> Launcher:
        self._routines = routines
        if self._is_last:
            self._vectors = self._record(routines)
        else:
            self._pass_on = routines.cut(self._trunk.states(routines, only_sampled=False))
        return self

    def prepare(self) -> None:
        self._routines.prepare()

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        self._routines.begin([self._for_kernels(chunk) for chunk in chunks])
        self._trunk.feed(chunks)
        if not self._is_last:
            self._pass_on()
            return lambda: [None] * len(chunks)
        with np.errstate(all="ignore"):  # What isn't finite fails its own request.
            vectors = iter(self._vectors(chunks))
            picks = [self._pick(next(vectors), brief_of(chunk)) if chunk.sampling else None for chunk in chunks]
        return lambda: picks

    def _record(self, routines: Routines) -> Callable[[Sequence[Chunk]], Sequence[Floats]]:
        """Returns what gives a vector for each chunk that ends its prompt."""
        if self._keeps_first or self._keeps_last:
            return partial(_sampled, routines.cut(self._project(self._trunk.states(routines, only_sampled=True))))
        pooled = partial(self._pool, routines.cut(self._trunk.states(routines, only_sampled=False)))
        if not self._layers:
            return pooled
        given = routines.given(len(self._modes) * self._trunk.width)
        projected = routines.cut(self._project(routines.keep_sampled(given)))

        def vectors(chunks: Sequence[Chunk]) -> Sequence[Floats]:
            for (_, end), vector in zip(_finished(chunks), pooled(chunks), strict=True):
                given[end - 1] = torch.from_numpy(vector)
            return _sampled(projected, chunks)

        return vectors

    def _for_kernels(self, chunk: Chunk) -> Chunk:
        """To the kernels a whole span is bidirectional, and a target keeps a chunk's first row."""
        if self._trunk.causal:
            chunk = chunk._replace(spans=())
        return chunk._replace(sampling=None, targets=(0,)) if self._keeps_first and chunk.sampling else chunk

    def _pool(self, states: Routine, chunks: Sequence[Chunk]) -> list[Floats]:
        rows = _on_host(states()[: sum(len(chunk.tokens) for chunk in chunks)])
        passages = ((rows[end - len(x.tokens) : end], brief_of(x).skipped_tokens) for x, end in _finished(chunks))
        return [np.concatenate([pool(own, mode, skipped) for mode in self._modes]) for own, skipped in passages]

    def _project(self, x: Tensor) -> Tensor:
        for linear, activation in self._layers:
            x = _activate(self._routines, linear(self._routines, x), activation)
        return x

    def _pick(self, vector: Floats, brief: Brief) -> Pick:
        if not np.isfinite(vector).all():
            return Pick(NOT_FINITE, None)
        vector = vector[: brief.dimensions or None]
        if brief.activates:
            vector = activated(vector, self._recipe.activation) if self._recipe.labels else normalized(vector)
        return Pick(0, None, vector=vector.astype("<f4").tobytes())


def _finished(chunks: Sequence[Chunk]) -> list[tuple[Chunk, int]]:
    """Those that end their prompts, each with the end of its rows."""
    ends = accumulate(len(chunk.tokens) for chunk in chunks)
    return [(chunk, end) for chunk, end in zip(chunks, ends, strict=True) if chunk.sampling]


def _sampled(routine: Routine, chunks: Sequence[Chunk]) -> list[Floats]:
    return list(_on_host(routine()[: len(_finished(chunks))]))


def _on_host(rows: Tensor) -> Floats:
    return rows.cpu().float().numpy()


def _activate(ops: Operations, x: Tensor, kind: DenseActivation) -> Tensor:
    if kind == "tanh":
        return ops.add(ops.multiply(ops.activate(ops.multiply(x, 2.0), "sigmoid"), 2.0), -1.0)
    return x if kind == "identity" else ops.activate(x, kind)
