"""The launchers for mixtures of experts."""

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu.recorder import Recorder
from greenroom.kernels.operations import Activation, PackedMatrix
from greenroom.kernels.operations.experts import (
    Choices,
    ClampedSwiglu,
    ExpertMlps,
    ExpertOperations,
    Projections,
    Routing,
)


class Experts(ExpertOperations):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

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
        buffer = recorder.new(rows, experts)
        logits = recorder.activations(buffer, rows)
        inputs = recorder.activations(x, rows, router.inputs)
        recorder.native.matmul(rows, inputs, recorder.matrix(router), recorder.vector(bias, experts), False, logits)
        top, score, normalize, scale, groups, top_groups, group_best = routing
        choices = Choices(recorder.new(rows, top).view(torch.int32), recorder.new(rows, top), experts)
        recorder.native.route(
            rows,
            logits,
            _native.Routing(top, score == "sigmoid", normalize, scale, groups, top_groups, group_best),
            recorder.vector(correction, experts),
            recorder.vector(scales, experts),
            native_choices(choices),
        )
        return choices

    def mix(self, x: Tensor, choices: Choices, mlps: ExpertMlps, *, add_to: Tensor | None = None) -> Tensor:
        recorder, rows, width = self._recorder, self._recorder.rows_of(x), mlps.down.outputs
        mlps.check(choices.among)
        require(recorder.rows_of(choices.experts) is rows, "rows for tokens and rows for samples can't be mixed")
        out = recorder.new(rows, width) if add_to is None else add_to
        visits = min(_native.WAVE_VISITS, choices.experts.numel())
        inner, results = recorder.buffers.take(visits, mlps.gate_and_up.outputs), recorder.buffers.take(visits, width)
        recorder.native.mix_experts(
            rows,
            recorder.activations(x, rows, width),
            native_choices(choices),
            native_projections(recorder, mlps.gate_and_up),
            native_projections(recorder, mlps.down),
            native_gating(mlps.activation),
            mlps.weighs_input,
            add_to is not None,
            _native.Activations(inner.data_ptr(), inner.stride(0), inner.shape[1]),
            _native.Activations(results.data_ptr(), width, width),
            recorder.activations(out, rows, width),
        )
        return out


def native_projections(recorder: Recorder, projections: Projections) -> _native.Projections:
    data = projections.data
    bias = recorder.vector(projections.bias, len(data) * projections.outputs)
    return _native.Projections(recorder.matrix(projections.matrix(0)), data.stride(0) * data.itemsize, bias)


def native_choices(choices: Choices) -> _native.Choices:
    experts, weights, among = choices
    return _native.Choices(experts.data_ptr(), weights.data_ptr(), experts.shape[1], among)


def native_gating(activation: Activation | ClampedSwiglu) -> _native.Gating:
    if isinstance(activation, str):
        return _native.Gating(_native.Activation[activation.upper()], 0, 0)
    require(activation.limit > 0, "the clamped SwiGLU's limit must be positive")
    return _native.Gating(_native.Activation.SILU, *activation)
