"""Runs a model's code with made-up weights, to learn its script and whether we can run it rightly."""

import inspect
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from greenroom.models.fallback.parameters import Parameter, furnish
from greenroom.models.fallback.script import (
    Head,
    Script,
    check_choice,
    probe_logits,
    read_attention,
    read_experts,
    read_head,
)
from greenroom.models.fallback.stage import ROW_MULTIPLE, AttentionCall, Handle, Stage, Unsupported, padded

_HOST = torch.device("cpu")
_MIXING = "it mixes tokens outside transformers' attention interface, or ignores position_ids"


def rehearse(model: Any, parameters: Mapping[str, Parameter], context_tokens: int) -> Script:
    """A step's rows come from many sequences, so outside attention each must follow from its token and position."""
    generator, rng = torch.Generator().manual_seed(0), random.Random(0)
    furnish(model, parameters, lambda name: 0.5 + torch.rand(parameters[name].shape, generator=generator), _HOST)
    head = (model.get_output_embeddings() or model.lm_head).weight.handle
    positions = [*range(ROW_MULTIPLE), context_tokens // 2, context_tokens - 1]
    tokens = [rng.randrange(parameters[head.parameter].shape[0]) for _ in positions]

    def rehearsal(rows: slice) -> _Rehearsal:
        return _Rehearsal(tokens[rows], positions[rows], parameters, head)

    whole, some, resumed = rehearsal(slice(None)), rehearsal(few := slice(3, 20, 2)), rehearsal(slice(None))
    logits = whole.play(model).logits
    if not whole.script.attention:
        raise Unsupported("it doesn't use transformers' attention interface")
    if whole.script.head is None:
        raise Unsupported("its logits don't come from its output embeddings")
    some.play(model)
    if some.script != whole.script or not _alike(some.hidden, whole.hidden[few]):
        raise Unsupported(_MIXING)
    (unnumbered := rehearsal(slice(ROW_MULTIPLE))).play(model, position_ids=None)
    if not _alike(unnumbered.hidden, whole.hidden[:ROW_MULTIPLE]):
        raise Unsupported("its positions don't count up from 0")
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    resumed.play(model, use_cache=True, **{name: _LongCache(context_tokens)})
    if not _alike(resumed.hidden, whole.hidden):
        raise Unsupported("it takes positions or other state from transformers' cache")
    whole.script.head = read_head(whole.script.head, whole.probe, logits[0, 0])
    return whole.script


class _Rehearsal(Stage):
    """Each operation is some bounded function of one row, so any mixing of rows is the model's own."""

    hidden: Tensor  # What the head was given.

    def __init__(
        self, tokens: Sequence[int], positions: Sequence[int], parameters: Mapping[str, Parameter], head: Handle
    ) -> None:
        super().__init__(tokens, positions, _HOST)
        self._parameters = parameters
        self._head = head
        self.probe = probe_logits(parameters[head.parameter].shape[0])
        self.script = Script()

    def multiply(self, x: Tensor, matrix: Handle, bias: Tensor | None) -> Tensor:
        x = self._real_rows(x, matrix.parameter)
        if matrix == self._head:
            self.hidden, self.script.head = x, Head(matrix, bias is not None)
            return self.probe.repeat(len(self.tokens), 1)
        self.script.products.add(matrix)
        outputs = torch.arange(self._parameters[matrix.parameter].shape[matrix.transposed])
        return padded(x[:, outputs % x.shape[1]] * outputs.sin() + x.mean(1, keepdim=True)).tanh()

    def look_up(self, ids: Tensor, table: Handle) -> Tensor:
        rows, width = self._parameters[table.parameter].shape
        if not 0 <= ids.min() <= ids.max() < rows:
            raise Unsupported(f"it looks up rows that {table.parameter} doesn't have")
        (self.script.embeddings if torch.equal(ids, self.tokens) else self.script.other_tables).add(table.parameter)
        return (ids[:, None] + torch.arange(width)).sin()

    def attend(self, call: AttentionCall) -> Tensor:
        self.script.attention.append(layer := read_attention(call))
        self._real_rows(call.queries, "attention")
        keys, values = (x.repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (call.keys, call.values))
        return values + (call.queries * (keys + 1)).tanh().sum(2, keepdim=True).sin()

    def mix_experts(self, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        layer = read_experts(module, top=chosen.shape[1])
        self.script.experts[layer.down.parameter] = layer
        self._real_rows(x, layer.down.parameter)
        check_choice(chosen.sort().values, module.down_proj.shape[0])
        return (x * (weights * chosen.sin()).sum(1, keepdim=True)).tanh()

    def _real_rows(self, x: Tensor, name: str) -> Tensor:
        """The kernels will compute only these."""
        if len(x) != len(self.tokens):
            raise Unsupported(f"it doesn't give {name} one row for each token")
        if not _alike(x, padded(x[: self.rows])):
            raise Unsupported(f"{_MIXING}, before {name}")
        return x[: self.rows]


class _LongCache(DynamicCache):
    """Claims to hold many tokens, and keeps none."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._tokens

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states


def _alike(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-4 * float(second.abs().max()))
