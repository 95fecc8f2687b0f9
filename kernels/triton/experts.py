"""Mixtures of experts.

A choice is one row's choice of one expert, numbered `row * top + i`. Each expert lists its choices, and a program of a
projection takes a tile of one expert's list. The grid allows for the worst spread of choices, so it needs no count
from the device. A choice's results lie at its own number, so they don't depend on its place in a list.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.operations import Activation, PackedMatrix
from greenroom.kernels.operations.experts import (
    Choices,
    ClampedSwiglu,
    ExpertMlps,
    ExpertOperations,
    Projections,
    Routing,
)
from greenroom.kernels.triton.adapters import Adapters
from greenroom.kernels.triton.functions import activation
from greenroom.kernels.triton.matmul import matmul_in
from greenroom.kernels.triton.ordering import ordered_for, ordered_for_experts
from greenroom.kernels.triton.patching import ExpertPatches, Patcher, add_expert_patches
from greenroom.kernels.triton.product import product
from greenroom.kernels.triton.recorder import Activations, Recorder
from greenroom.kernels.triton.routing import route
from greenroom.kernels.triton.sizes import Rows
from greenroom.kernels.triton.tiles import tile_for_matrix

_BLOCK_ELEMENTS = 1024
_ROUTER_TILE_ROWS = 16


class _Lists(NamedTuple):
    choices: Tensor  # [expert, room]. No row chooses an expert twice, so the room is a step's rows.
    lengths: Tensor
    room: int


class Experts(ExpertOperations):
    def __init__(self, recorder: Recorder, adapters: Adapters) -> None:
        self._recorder = recorder
        self._adapters = adapters

    def route(
        self,
        x: Tensor,
        router: PackedMatrix,
        routing: Routing,
        *,
        bias: Tensor | None = None,
        correction: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Choices:
        recorder, rows, experts = self._recorder, self._recorder.rows_of(x), router.outputs
        routing.check(experts)
        logits, weight = recorder.new(rows, experts, torch.float32), recorder.matrix(router)
        inputs, out = ordered_for(recorder, x, rows, weight), recorder.activations(logits, rows)
        # A router has so few outputs that only short tiles give every processor work, whatever the step's size.
        tile = tile_for_matrix(_ROUTER_TILE_ROWS, experts, weight, x.itemsize, recorder.chip)
        bias = recorder.vector(bias, experts)
        for size in recorder.sizes:
            matmul_in(recorder, size, range(size.of(rows)), inputs, weight, bias, out, tile=tile)
        Patcher(self._adapters, x, router).add(logits)
        return route(recorder, logits, routing, correction, scales)

    def mix(self, x: Tensor, choices: Choices, mlps: ExpertMlps, *, add_to: Tensor | None = None) -> Tensor:
        recorder, rows, width = self._recorder, self._recorder.rows_of(x), mlps.down.outputs
        mlps.check(choices.among)
        recorder.activations(x, rows, width)
        recorder.activations(choices.experts, rows)
        results = self.visit(x, rows, choices, mlps, lambda gated: gated)
        out = recorder.new(rows, width) if add_to is None else add_to
        recorder.activations(out, rows, width)
        self.add_results(results, choices.experts.shape[1], out, add=add_to is not None)
        return out

    def visit(
        self,
        x: Tensor,
        rows: Rows,
        choices: Choices,
        mlps: ExpertMlps,
        complete: Callable[[Tensor], Tensor],
        pooled_rows: Tensor | None = None,
    ) -> Tensor:
        """Each choice's weighted result. One of the expert -1 has none. The last two are as in kernels/ranks.py."""
        recorder, count, (room, top) = self._recorder, choices.among, choices.experts.shape
        chosen = Activations(choices.experts, top, recorder.inputs.count(rows) if pooled_rows is None else pooled_rows)
        lists = _Lists(recorder.scratch((count, room), torch.int32), recorder.scratch((count,), torch.int32), room)
        recorder.launch(_list_choices, lambda _: (count,), chosen, lists, BLOCK=_BLOCK_ELEMENTS)
        before, after = (choices.weights, None) if mlps.weighs_input else (None, choices.weights)
        inner = complete(self._project(x, rows, chosen, lists, mlps.gate_and_up, before, mlps.activation))
        return self._project(inner, rows, chosen, lists, mlps.down, after)

    def add_results(self, results: Tensor, top: int, out: Tensor, *, add: bool) -> None:
        recorder, rows, width = self._recorder, self._recorder.rows_of(out), results.shape[1]
        columns = min(_BLOCK_ELEMENTS, triton.next_power_of_2(width))
        height = _BLOCK_ELEMENTS // columns
        recorder.launch(
            _add_results,
            lambda size: (triton.cdiv(size.of(rows), height), triton.cdiv(width, columns)),
            results,
            recorder.activations(out, rows, width),
            width,
            TOP=top,
            ADD=add,
            ROWS=height,
            COLUMNS=columns,
        )

    def _project(
        self,
        x: Tensor,
        rows: Rows,
        chosen_experts: Activations,
        lists: _Lists,
        projections: Projections,
        weights: Tensor | None,
        gating: Activation | ClampedSwiglu | None = None,
    ) -> Tensor:
        """A row for each choice. `x` has one for each too, unless this is the gate and up projection."""
        recorder, experts, outputs = self._recorder, len(projections.data), projections.outputs
        first, top = recorder.matrix(projections.matrix(0)), chosen_experts.stride
        stride, row_choices = projections.data.stride(0) // first.data.itemsize, top if gating else 1
        replicas = lists.room // recorder.limits.tokens
        patches = None
        if self._adapters.slots and replicas == 1:
            addresses, number = self._adapters.of_rows(rows), self._adapters.number_experts(projections)
            patches = ExpertPatches(addresses, x, x.stride(0), number, row_choices, top)
        if first.order is not None:
            x, row_choices = ordered_for_experts(recorder, x, rows, chosen_experts, first.order, stride, row_choices), 1
        out = recorder.scratch((lists.room * top, outputs // 2 if gating else outputs), recorder.dtype)
        arguments = (
            x,
            x.stride(0),
            lists,
            first.data,
            stride,
            first.coded,
            patches,
            recorder.vector(projections.bias, experts * outputs),
            weights,
            out,
            outputs,
            projections.inputs,
            *(map(float, gating) if isinstance(gating, ClampedSwiglu) else (None, None)),
        )
        for size in recorder.sizes:
            choices = replicas * size.of(rows) * top
            chosen = min(choices, experts)
            # Half as many rows again as an even spread gives, so that few experts need a second, thin tile.
            usual_rows = min(choices // top, 3 * choices // (2 * chosen))
            tile = tile_for_matrix(usual_rows, chosen * outputs, first, x.itemsize, recorder.chip)
            recorder.launch_in(
                size,
                _project,
                (triton.cdiv(outputs, tile.outputs), chosen + (choices - chosen) // tile.rows),
                *arguments,
                ROW_CHOICES=row_choices,
                GATING="clamped" if isinstance(gating, ClampedSwiglu) else gating,
                EXPERTS=experts,
                PADDED_EXPERTS=triton.next_power_of_2(experts),
                ROWS=tile.rows,
                OUTPUTS=tile.outputs,
                INPUTS=tile.inputs,
                SWAPPED=tile.swapped,
                RAGGED=projections.inputs % tile.inputs > 0,
                **tile.compiler_options(recorder.chip),
            )
        return out


@triton.jit
def _list_choices(experts, lists, BLOCK: tl.constexpr):
    expert, choices, length = tl.program_id(0), tl.load(experts.rows) * experts.stride, 0
    for first in range(0, choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        mine = tl.load(experts.data + choice, choice < choices, -1) == expert
        tl.store(lists.choices + expert * lists.room + length + tl.cumsum(mine.to(tl.int32)) - 1, choice, mine)
        length += tl.sum(mine.to(tl.int32))
    tl.store(lists.lengths + expert, length)


@triton.jit
def _project(
    x, x_stride, lists, matrices, matrix_stride, coded, patches, bias, weights, out, outputs, inputs, alpha, limit,
    ROW_CHOICES: tl.constexpr, GATING: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SWAPPED: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    expert, first_entry = _find_tile(lists.lengths, tl.program_id(1), EXPERTS, PADDED_EXPERTS, ROWS)
    if expert < EXPERTS:
        entry = first_entry + tl.arange(0, ROWS)[:, None]
        live = entry < tl.load(lists.lengths + expert)
        choice = tl.load(lists.choices + expert * lists.room + entry, live, 0).to(tl.int64)
        output = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1)
        if GATING is not None:  # Each of the gate's outputs goes beside the up projection's that it multiplies.
            output = output // 2 + output % 2 * (outputs // 2)
        x_rows, matrix = x + choice // ROW_CHOICES * x_stride, matrices + expert.to(tl.int64) * matrix_stride
        total = product(x_rows, live, matrix, coded, output, inputs, INPUTS, SWAPPED, RAGGED)
        if patches is not None:
            total = add_expert_patches(total, patches, expert, choice, live, output, inputs, INPUTS)
        if bias is not None:
            total += tl.load(bias + expert * outputs + output)[None, :]
        if weights is not None:
            total *= tl.load(weights + choice, live, 0.0)
        if GATING is None:
            _store(out, choice, live, outputs, total)
        else:
            gate, up = tl.split(tl.reshape(total, (ROWS, OUTPUTS // 2, 2)))
            _store(out, choice, live, outputs // 2, _gated(gate, up, alpha, limit, GATING))


@triton.jit
def _find_tile(lengths, tile, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Its expert, and where in that expert's list it starts. A spare tile's expert is past the last."""
    expert = tl.arange(0, PADDED_EXPERTS)
    tiles = (tl.load(lengths + expert, expert < EXPERTS, 0) + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles) <= tile
    return tl.sum(passed.to(tl.int32)), (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS


@triton.jit
def _gated(gate, up, alpha, limit, GATING: tl.constexpr):
    if GATING == "clamped":  # `tl.minimum` would lose a NaN.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        result = gate * activation(alpha * gate, "sigmoid") * (up + 1)
    else:
        result = activation(gate, GATING) * up
    return result


@triton.jit
def _store(out, choice, live, width, block):
    column = tl.program_id(0) * block.shape[1] + tl.arange(0, block.shape[1])[None, :]
    tl.store(out + choice * width + column, block, live & (column < width))


@triton.jit
def _add_results(results, out, width, TOP: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = out.data + row * out.stride + column, (row < tl.load(out.rows)) & (column < width)
    total = tl.load(at, inside, 0.0).to(tl.float32) if ADD else tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(TOP):
        total += tl.load(results + (row * TOP + index).to(tl.int64) * width + column, inside, 0.0).to(tl.float32)
    tl.store(at, total, inside)
