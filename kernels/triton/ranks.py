"""The ranks' operations on a GPU.

An exchange is captured in its size's graph. So it moves all the rows that the size has room for, and nothing in it may
depend on what the host would have to read from the device.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels import ranks
from greenroom.kernels.circle import Circle
from greenroom.kernels.operations import Operations, PackedMatrix
from greenroom.kernels.operations.experts import ExpertMlps
from greenroom.kernels.peers import Peers
from greenroom.kernels.ranks import Batch, Exchange
from greenroom.kernels.triton import rowwise
from greenroom.kernels.triton.experts import Experts
from greenroom.kernels.triton.recorder import Recorder
from greenroom.kernels.triton.sampler import Sampler, Slices
from greenroom.kernels.triton.sizes import Rows, Size


class Ranks(ranks.Ranks):
    def __init__(
        self, ops: Operations, recorder: Recorder, experts: Experts, sampler: Sampler, peers: Peers | None
    ) -> None:
        super().__init__(ops, recorder.limits, peers)
        self._recorder = recorder
        self._experts = experts
        self._sampler = sampler

    def agree(self, size: Size) -> Size:
        """What holds every replica's step, since their graphs must make the same exchanges."""
        if not self.pools:
            return size
        *counts, prefills, uneven = self.peers.most_of_replicas([*size[:3], not size.decodes, size.uneven])
        return Size(counts[0], counts[1], counts[2], not prefills, bool(uneven))

    def _record(self, like: Tensor, exchange: Exchange, *, pooled: bool = False) -> None:
        for size in self._recorder.sizes:
            self._recorder.call_in(size, partial(exchange, size.of(self._recorder.rows_of(like))))

    def _new(self, like: Tensor | None, width: int) -> Tensor:
        if like is None:
            return self._recorder.new(Rows.TOKENS, width)
        return self._recorder.new(self._recorder.rows_of(like), width, like.dtype)

    def _scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._recorder.scratch(tuple(shape), dtype)

    def _unleased(self, x: Tensor) -> Tensor:
        unleased: Tensor = self._recorder.unleased(x)
        return unleased

    def _counter(self, like: Tensor) -> Tensor:
        return self._recorder.inputs.count(self._recorder.rows_of(like))[:1]

    def _pooled_counter(self, like: Tensor) -> Tensor:
        rows, replicas = self._recorder.rows_of(like), self.peers.replicas.size
        feed = self._recorder.inputs.feed
        return feed(("pooled", rows), 1, lambda _, size: np.array([replicas * size.of(rows)], np.int32))

    def _tokens(self, count: int) -> Tensor:
        inputs = self._recorder.inputs
        tokens = inputs.tokens[:count]
        return torch.where(tokens < 0, inputs.seat_picks[(-1 - tokens).clamp(min=0)], tokens)

    def _share_rows(self, circle: Circle, rows: Tensor, owners: Tensor) -> None:
        circle.merge(rows.masked_fill_(owners[:, None] != circle.index, 0))

    def _return_rows(self, circle: Circle, rows: Tensor, owners: Tensor, out: Tensor) -> None:
        circle.merge_apart(rows.masked_fill_(owners.view(-1, 1) != circle.index, 0), out)

    def _embed_own(self, table: PackedMatrix, first_token: int, scale: float) -> Tensor:
        recorder = self._recorder
        indices = torch.zeros(self._limits.tokens, dtype=torch.int32, device=recorder.device)

        def find(count: int) -> None:
            indices[:count] = (self._tokens(count) - first_token).clamp(0, table.outputs - 1)

        self._record(indices, find)
        return rowwise.embed(recorder, table, indices, scale)

    def _sample_sliced(
        self, x: Tensor, head: PackedMatrix, entries: Sequence[int], bias: Tensor | None, softcap: float | None
    ) -> None:
        self._sampler.record(
            x, head, bias, softcap, slices=Slices(sum(entries), partial(self._gathering, widths=entries))
        )

    def _run_experts(self, batch: Batch, mlps: ExpertMlps, complete: Callable[[Tensor], Tensor]) -> Tensor:
        rows = self._recorder.rows_of(batch.like)
        return self._experts.visit(batch.x, rows, batch.choices, mlps, complete, batch.pooled_rows)

    def _add_results(self, results: Tensor, top: int, out: Tensor, *, add: bool) -> None:
        self._experts.add_results(results, top, out, add=add)
