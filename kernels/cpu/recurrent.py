"""The launchers of the recurrent operations."""

from torch import Tensor

from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu._native import Rows
from greenroom.kernels.cpu.recorder import Recorder
from greenroom.kernels.operations.recurrent import (
    Decay,
    HeadShape,
    RecurrentOperations,
    StateSlots,
    convolution_taps,
)


class Recurrent(RecurrentOperations):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateSlots) -> Tensor:
        recorder, width, taps = self._recorder, x.shape[1], convolution_taps(x, weight)
        out = recorder.new(Rows.TOKENS, width)
        recorder.native.convolve(
            recorder.tokens(x),
            recorder.vector(weight, taps * width),
            recorder.vector(bias, width),
            self._slots(state, (taps - 1) * width),
            recorder.tokens(out),
        )
        return out

    def selective_scan(
        self,
        x: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        log_rates: Tensor,
        skip: Tensor,
        state: StateSlots,
    ) -> Tensor:
        recorder, width, key_dim = self._recorder, x.shape[1], keys.shape[1]
        out = recorder.new(Rows.TOKENS, width)
        recorder.native.selective_scan(
            recorder.tokens(x),
            recorder.tokens(steps, width),
            recorder.tokens(keys),
            recorder.tokens(queries, key_dim),
            recorder.vector(log_rates, key_dim * width),
            recorder.vector(skip, width),
            self._slots(state, key_dim * width),
            recorder.tokens(out),
        )
        return out

    def grouped_scan(
        self,
        x: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        decay: Decay,
        skip: Tensor,
        state: StateSlots,
        *,
        groups: int,
        step_range: tuple[float, float],
    ) -> Tensor:
        scan, out = self._head_scan(x, steps, keys, queries, decay, state, groups)
        self._recorder.native.grouped_scan(scan, self._recorder.vector(skip, steps.shape[1]), *step_range)
        return out

    def delta_rule(
        self,
        values: Tensor,
        steps: Tensor,
        keys: Tensor,
        queries: Tensor,
        decay: Decay,
        strengths: Tensor,
        state: StateSlots,
        *,
        groups: int,
    ) -> Tensor:
        scan, out = self._head_scan(values, steps, keys, queries, decay, state, groups)
        self._recorder.native.delta_rule(scan, self._recorder.tokens(strengths, steps.shape[1]))
        return out

    def _head_scan(
        self, values: Tensor, steps: Tensor, keys: Tensor, queries: Tensor, decay: Decay, state: StateSlots, groups: int
    ) -> tuple[_native.HeadScan, Tensor]:
        recorder, shape = self._recorder, HeadShape.of(values, steps, keys, groups)
        out = recorder.new(Rows.TOKENS, values.shape[1])
        scan = _native.HeadScan(
            recorder.tokens(values),
            recorder.tokens(steps),
            recorder.tokens(keys),
            recorder.tokens(queries, keys.shape[1]),
            recorder.vector(decay.log_rates, shape.heads),
            recorder.vector(decay.step_bias, shape.heads),
            groups,
            self._slots(state, shape.state_elements),
            recorder.tokens(out),
        )
        return scan, out

    def _slots(self, state: StateSlots, elements: int) -> _native.StateSlots:
        state.check(elements)
        self._recorder.limits.use_group(state.group, len(state.data), "recurrent")
        return _native.StateSlots(self._recorder.keep_alive(state.data), state.data.stride(0), elements, state.group)
