"""Runs a model's code for real. Each thing that its script asks for is recorded once, as a routine of kernels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.device import Launcher, Picks, Routine, Routines
from greenroom.kernels.operations.experts import Choices
from greenroom.kernels.step import Chunk
from greenroom.models.cache import KeysAndValues
from greenroom.models.fallback.script import AttentionLayer, Head, Script, check_choice
from greenroom.models.fallback.stage import AttentionCall, Handle, Stage, padded
from greenroom.models.layers.experts import Experts
from greenroom.models.layers.linear import look_up
from greenroom.models.share import Cut
from greenroom.models.weights import Matrix, Vector

# Takes the real rows of its arguments, and returns rows that last only until the next one is called.
Cue = Callable[..., Tensor]


class Holdings(NamedTuple):
    """What the arena holds for a script."""

    matrices: dict[Handle, Matrix]
    other_tables: dict[str, Vector]
    experts: dict[str, Experts]
    rooms: list[KeysAndValues]
    heads: list[Cut]  # Of each layer's queries.


class Performer(Launcher):
    """Every slice runs the model's code on whole rows, so each routine gathers what it has made."""

    def __init__(self, model: Any, script: Script, holdings: Holdings, routines: Routines) -> None:
        assert script.head
        self._model = model
        self._routines = routines
        self._inbox = cache(self._new_inbox)
        ops, matrices = routines, holdings.matrices
        self.embeddings = {x: routines.cut(look_up(ops, matrices[Handle(x, False)])) for x in script.embeddings}
        self.other_tables = {x: vector.data.view(vector.parts[0].shape) for x, vector in holdings.other_tables.items()}
        self.products = {handle: self._product(matrices[handle]) for handle in sorted(script.products)}
        self.attention = list(map(self._attention, script.attention, holdings.rooms, holdings.heads))
        self.experts = {name: self._mixture(holdings.experts[name], x.top) for name, x in script.experts.items()}
        self.head, self.sample = script.head.matrix, self._sampler(script.head, matrices[script.head.matrix])

    def prepare(self) -> None:
        self._routines.prepare()

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        self._routines.begin(chunks)
        try:
            if chunks:
                with suppress(_Sampled):
                    _Performance(self, chunks, self._routines.place).play(self._model)
        finally:  # If it was the device that failed, this says so.
            picks = self._routines.finish()
        return lambda: picks

    def _new_inbox(self, role: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        routines = self._routines
        return torch.zeros(routines.limits.tokens, width, dtype=dtype or routines.dtype, device=routines.place)

    def _product(self, matrix: Matrix) -> Cue:
        ops, x = self._routines, self._inbox("x", matrix.packed.inputs)
        return _cue(ops.cut(ops.ranks.gather(ops.matmul(x, matrix.packed), matrix.cut.widths)), x)

    def _attention(self, layer: AttentionLayer, room: KeysAndValues, heads: Cut) -> Cue:
        ops, counts = self._routines, {"queries": layer.heads, "keys": layer.kv_heads, "values": layer.kv_heads}
        queries, keys, values = (self._inbox(role, count * layer.head_dim) for role, count in counts.items())
        sinks = torch.zeros(layer.heads, device=self._routines.place) if layer.has_sinks else None
        width, kv_width = heads.times(layer.head_dim), room.kv_heads.times(layer.head_dim)
        own_queries, own_sinks = _own(queries, width), None if sinks is None else _own(sinks, heads)
        ops.rope_and_store(own_queries, _own(keys, kv_width), _own(values, kv_width), None, room.pages)
        mixed = ops.attend(own_queries, room.pages, layer.scale, softcap=layer.softcap, sinks=own_sinks)
        cue = _cue(ops.cut(ops.ranks.gather(mixed, width.widths)), queries, keys, values, sinks)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
            widened = (_widened(x, layer.head_dim).flatten(1) for x in (queries, keys, values))
            return cue(*widened, sinks).view(-1, layer.heads, layer.head_dim)[..., : values.shape[2]]

        return attend

    def _mixture(self, experts: Experts, top: int) -> Cue:
        x, count = self._inbox("x", experts.sizes.width), experts.sizes.experts
        choices = Choices(self._inbox("chosen", top, torch.int32), self._inbox("weights", top, torch.float32), count)
        cue = _cue(self._routines.cut(experts(self._routines, x, choices)), x, choices.experts, choices.weights)

        def mix(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            chosen, order = chosen.sort()
            check_choice(chosen, count)
            return cue(x, chosen, weights.gather(1, order))

        return mix

    def _sampler(self, head: Head, matrix: Matrix) -> Cue:
        ops, x = self._routines, self._inbox("x", matrix.packed.inputs)
        bias = torch.zeros(int(matrix.cut), device=self._routines.place) if head.has_bias else None
        own_bias = None if bias is None else _own(bias, matrix.cut)
        ops.ranks.sample(ops.keep_sampled(x), matrix.packed, matrix.cut.widths, own_bias, head.softcap)
        cue = _cue(self._routines.cut(x), x, bias)
        return lambda x, bias: cue(x * head.scale, None if bias is None else bias * head.scale)


class _Sampled(Exception):
    """Ends a pass at its head. What the model would do to its logits, the sampler has done."""


class _Performance(Stage):
    def __init__(self, performer: Performer, chunks: Sequence[Chunk], place: torch.device) -> None:
        positions = [chunk.start + offset for chunk in chunks for offset in range(len(chunk.tokens))]
        super().__init__([token for chunk in chunks for token in chunk.tokens], positions, place)
        self._cues = performer
        self._attention = iter(performer.attention)

    def multiply(self, x: Tensor, matrix: Handle, bias: Tensor | None) -> Tensor:
        if matrix == self._cues.head:
            self._cues.sample(x[: self.rows], bias)
            raise _Sampled
        product = self._cues.products[matrix](x[: self.rows])[: self.rows].float()
        return padded(product if bias is None else product + bias)

    def look_up(self, ids: Tensor, table: Handle) -> Tensor:
        if table.parameter in self._cues.other_tables:
            return self._cues.other_tables[table.parameter][ids]
        return self._result(self._cues.embeddings[table.parameter]())

    def attend(self, call: AttentionCall) -> Tensor:
        return self._result(next(self._attention)(*(x[: self.rows] for x in call[:3]), call.sinks))

    def mix_experts(self, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        mix = self._cues.experts[module.down_proj.handle.parameter]
        return self._result(mix(x[: self.rows], chosen[: self.rows], weights[: self.rows]))

    def _result(self, rows: Tensor) -> Tensor:
        return padded(rows[: self.rows].float())


def _own(whole: Tensor, columns: Cut) -> Tensor:
    return whole.narrow(-1, columns.own.start, columns.held)


def _cue(routine: Routine, *inboxes: Tensor | None) -> Cue:
    def cue(*arguments: Tensor) -> Tensor:
        for inbox, argument in zip(inboxes, arguments, strict=True):
            if inbox is not None:
                inbox[: len(argument)] = argument
        return routine()

    return cue


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else torch.nn.functional.pad(x, (0, width - x.shape[-1]))
