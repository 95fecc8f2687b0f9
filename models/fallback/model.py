"""A model of transformers', as the registry gives it out."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from greenroom.kernels.device import Launcher, Routines
from greenroom.messages.layout import MAX_RANKS
from greenroom.models.cache import Cache
from greenroom.models.errors import ModelError
from greenroom.models.fallback.definition import define
from greenroom.models.fallback.parameters import Parameter, find_parameters, furnish
from greenroom.models.fallback.performance import Holdings, Performer
from greenroom.models.fallback.rehearsal import rehearse
from greenroom.models.fallback.script import ExpertLayer, Script
from greenroom.models.fallback.spelling import Spelling
from greenroom.models.fallback.stage import Handle, Unsupported
from greenroom.models.layers.experts import ExpertParts, Experts, Sizes
from greenroom.models.weights import Matrix, Vector, Weights

_TORCH_PATH = torch.backends.cpu.get_cpu_capability().lower()
_FEW_OUTPUTS = 1024  # A matrix with no more may be a router, or the keys' projection. Quantizing it would save little.


class _Study(NamedTuple):
    parameters: dict[str, Parameter]
    spelling: Spelling
    script: Script
    context_tokens: int


class Fallback:
    """Raises `ModelError` for a model that it can't run rightly."""

    short_rope_tokens: int | None = None
    software = f"transformers {transformers.__version__} and torch {torch.__version__} ({_TORCH_PATH})"

    def __init__(
        self, architecture: str, config_json: bytes, code_folder: Path | None, weights: Weights, cache: Cache
    ) -> None:
        layout = weights.share.layout
        if layout.pipeline > 1 or layout.replicas > 1:
            flags = "--pipeline-parallel-size" if layout.pipeline > 1 else "experts that replicas share"
            raise ModelError(f"{architecture} has no family here, and the fallback doesn't support {flags}")
        self._define = partial(define, config_json, code_folder)
        with _refusing(architecture):
            self._study = parameters, _, script, self.context_tokens = _study(config_json, code_folder)
            assert script.head
            self.vocab_size = parameters[script.head.matrix.parameter].shape[0]
            plain = [name for name, x in parameters.items() if not x.is_matrix or name in script.other_tables]
            self._vectors = {name: Vector(weights, [self._study.spelling.part(Handle(name, False))]) for name in plain}
            tables = {Handle(name, False) for name in script.embeddings} | {script.head.matrix}
            heads = [weights.share.heads(layer.heads, layer.kv_heads) for layer in script.attention]
            self._holdings = Holdings(
                {
                    handle: self._matrix(weights, handle, handle in tables)
                    for handle in sorted(script.products | tables)
                },
                {name: self._vectors[name] for name in script.other_tables},
                {name: self._experts(weights, layer) for name, layer in script.experts.items()},
                [
                    cache.keys_and_values(index, heads[index][1], layer.head_dim, layer.kind, layer.window)
                    for index, layer in enumerate(script.attention)
                ],
                [queries for queries, _ in heads],
            )

    def stage(self, routines: Routines) -> Launcher:
        model = self._define()
        furnish(model, self._study.parameters, lambda name: self._vectors[name].data, routines.place)
        return Performer(model, self._study.script, self._holdings, routines)

    def _matrix(self, weights: Weights, handle: Handle, is_table: bool) -> Matrix:
        outputs, inputs = self._study.parameters[handle.parameter].shape[:: -1 if handle.transposed else 1]
        parts = [self._study.spelling.part(handle)]
        cut = weights.share.cut(outputs, "columns") if outputs >= MAX_RANKS else None
        return Matrix(weights, parts, inputs, least_bits=8 if is_table or outputs <= _FEW_OUTPUTS else 4, cut=cut)

    def _experts(self, weights: Weights, layer: ExpertLayer) -> Experts:
        def stored(name: str, sizes: Sizes, expert: int) -> ExpertParts:
            part = partial(self._study.spelling.part, expert=expert)
            return ExpertParts(part(layer.gate_and_up), part(layer.down))

        count, *sides = self._study.parameters[layer.down.parameter].shape
        width, inner = reversed(sides) if layer.down.transposed else sides
        return Experts(weights, "", experts=count, width=width, inner=inner, activation=layer.activation, stored=stored)


@lru_cache(maxsize=1)  # A process builds its model several times, and its forks inherit this.
def _study(config_json: bytes, code_folder: Path | None) -> _Study:
    model = define(config_json, code_folder)
    parameters, context_tokens = find_parameters(model), model.config.get_text_config().max_position_embeddings
    spelling = Spelling(model, parameters)
    return _Study(parameters, spelling, rehearse(model, parameters, context_tokens), context_tokens)


@contextmanager
def _refusing(architecture: str) -> Iterator[None]:
    """The model's code may fail in any way at all."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        cause = (
            cause if isinstance(error, Unsupported | ModelError) else f"its code raised {type(error).__name__}: {cause}"
        )
        raise ModelError(f"the architecture {architecture} is not supported, even by the fallback: {cause}") from error
