"""The ranks' operations on a CPU. The host sees each pass's rows, so only those that are needed move."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from greenroom.kernels import ranks
from greenroom.kernels.checks import require
from greenroom.kernels.circle import Circle
from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu._native import Rows
from greenroom.kernels.cpu.experts import native_choices, native_gating, native_projections
from greenroom.kernels.cpu.recorder import Recorder
from greenroom.kernels.operations import Operations, PackedMatrix
from greenroom.kernels.operations.experts import ExpertMlps
from greenroom.kernels.peers import Peers
from greenroom.kernels.ranks import NOBODY, Batch, Exchange
from greenroom.kernels.step import Chunk


class Ranks(ranks.Ranks):
    def __init__(self, ops: Operations, recorder: Recorder, peers: Peers | None) -> None:
        super().__init__(ops, recorder.limits, peers)
        self._recorder = recorder
        self._chunks: Sequence[Chunk] = ()
        self._own = self._most = dict.fromkeys(Rows, 0)  # This pass's rows: here, and in the replica that has most.
        self._counters, self._pooled = ({rows: torch.zeros(1, dtype=torch.int32) for rows in Rows} for _ in range(2))

    def begin(self, chunks: Sequence[Chunk]) -> None:
        if not self.has_peers:
            return
        counts = [sum(len(chunk.tokens) for chunk in chunks), sum(chunk.sampled_rows for chunk in chunks)]
        self._chunks, self._own = chunks, dict(zip(Rows, counts, strict=True))
        if self.pools:
            self._most = dict(zip(Rows, self.peers.most_of_replicas(counts), strict=True))
        for rows in Rows:
            self._counters[rows].fill_(self._own[rows])
            self._pooled[rows].fill_(self.peers.replicas.size * self._most[rows])

    def _record(self, like: Tensor, exchange: Exchange, *, pooled: bool = False) -> None:
        rows = self._recorder.rows_of(like)

        def run() -> None:
            if count := (self._most if pooled else self._own)[rows]:
                exchange(count)

        self._recorder.interpose(run)

    def _new(self, like: Tensor | None, width: int) -> Tensor:
        return self._recorder.new(Rows.TOKENS if like is None else self._recorder.rows_of(like), width)

    def _scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        rows, width = shape
        return self._recorder.buffers.take(rows, width * dtype.itemsize // torch.float32.itemsize).view(dtype)

    def _unleased(self, x: Tensor) -> Tensor:
        return self._recorder.buffers.unleased(x)

    def _counter(self, like: Tensor) -> Tensor:
        return self._counters[self._recorder.rows_of(like)]

    def _pooled_counter(self, like: Tensor) -> Tensor:
        return self._pooled[self._recorder.rows_of(like)]

    def _tokens(self, count: int) -> Tensor:
        return torch.tensor([token for chunk in self._chunks for token in chunk.tokens], dtype=torch.int32)

    def _share_rows(self, circle: Circle, rows: Tensor, owners: Tensor) -> None:
        _trade(circle, [rows[owners == circle.index]] * circle.size, rows, owners)

    def _return_rows(self, circle: Circle, rows: Tensor, owners: Tensor, out: Tensor) -> None:
        own = owners == circle.index
        _trade(circle, rows[own.view(-1)].split_with_sizes(own.sum(1).tolist()), out, owners[circle.index])

    def _embed_own(self, table: PackedMatrix, first_token: int, scale: float) -> Tensor:
        recorder, out = self._recorder, self._new(None, table.inputs)
        recorder.native.embed_own(recorder.matrix(table), first_token, scale, recorder.tokens(out))
        return out

    def _sample_sliced(
        self, x: Tensor, head: PackedMatrix, entries: Sequence[int], bias: Tensor | None, softcap: float | None
    ) -> None:
        require(softcap is None or softcap > 0, "a softcap must be positive")
        recorder, height = self._recorder, _native.SLICE_ROWS
        operands = recorder.activations(x, Rows.SAMPLES, head.inputs), recorder.matrix(head)
        logits = recorder.buffers.take(height, sum(entries))
        own = self.own(logits, entries)
        gather = self._gathering(own, logits, entries)
        for first in range(0, self._limits.tokens, height):

            def gather_from(count: int, first: int = first) -> None:
                if count > first:
                    gather(min(height, count - first))

            recorder.native.compute_logits(first, *operands, recorder.vector(bias, head.outputs), _matrix(own))
            self._record(x, gather_from)
            recorder.native.pick_tokens(first, _matrix(logits), softcap or 0)

    def _run_experts(self, batch: Batch, mlps: ExpertMlps, complete: Callable[[Tensor], Tensor]) -> Tensor:
        gated = complete(self._project(batch, batch.x, mlps, gates=True))
        return self._project(batch, gated, mlps, gates=False)

    def _project(self, batch: Batch, x: Tensor, mlps: ExpertMlps, *, gates: bool) -> Tensor:
        recorder, projections = self._recorder, mlps.gate_and_up if gates else mlps.down
        choices = batch.choices.experts.numel()
        wave = recorder.buffers.take(min(_native.WAVE_VISITS, choices), projections.outputs)
        out = recorder.buffers.take(choices, projections.outputs // 2 if gates else projections.outputs)
        recorder.native.project_choices(
            recorder.rows_of(batch.like),
            0 if batch.pooled_rows is None else recorder.keep_alive(batch.pooled_rows),
            _matrix(x),
            native_choices(batch.choices),
            native_projections(recorder, projections),
            gates,
            native_gating(mlps.activation),
            mlps.weighs_input == gates,
            _matrix(wave),
            _matrix(out),
        )
        return out

    def _add_results(self, results: Tensor, top: int, out: Tensor, *, add: bool) -> None:
        recorder, rows = self._recorder, self._recorder.rows_of(out)
        total = recorder.activations(out, rows, results.shape[1])
        zero = _native.Activations(recorder.vector(torch.zeros(1), 1), 0, 1)
        for index in range(top):
            so_far = total if add or index else zero
            recorder.native.combine(rows, _matrix(results[index::top]), so_far, False, total)


def _matrix(x: Tensor) -> _native.Activations:
    return _native.Activations(x.data_ptr(), x.stride(0), x.shape[1])


def _trade(circle: Circle, given: Sequence[Tensor], out: Tensor, owners: Tensor) -> None:
    """Each row of `out` that has an owner is taken from it."""
    unowned, *taken_rows = torch.bincount(owners - NOBODY, minlength=1 + circle.size).tolist()
    taken = out.new_empty((sum(taken_rows), out.shape[1]))
    parts = taken.split_with_sizes(taken_rows)
    parts[circle.index].copy_(given[circle.index])
    circle.trade(given, parts)
    out[owners.argsort(stable=True)[unowned:]] = taken
