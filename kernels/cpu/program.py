"""The launchers. Each checks its shapes and appends to a native program, which `run` replays with no Python in it."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu._native import Rows
from greenroom.kernels.cpu.adapters import Adapters
from greenroom.kernels.cpu.experts import Experts
from greenroom.kernels.cpu.latent import Latent
from greenroom.kernels.cpu.memory import private_memory
from greenroom.kernels.cpu.pages import kv_pages
from greenroom.kernels.cpu.ranks import Ranks
from greenroom.kernels.cpu.recorder import Recorder
from greenroom.kernels.cpu.recurrent import Recurrent
from greenroom.kernels.cpu.steps import native_chunks, picks_of
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import Activation, KVPages, Operations, PackedMatrix
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk, Pick
from greenroom.messages.model import Precision


class Program(Operations):
    def __init__(
        self,
        path: str,
        limits: StepLimits,
        threads: int,
        progress: memoryview,
        precision: Precision = "float32",
        peers: Peers | None = None,
    ) -> None:
        require(min(threads, limits.tokens, limits.positions) > 0, "sizes must be positive")
        self._progress = ctypes.c_uint64.from_buffer(progress)
        self._native = _native.Program(path, threads, ctypes.addressof(self._progress))
        self._limits = limits
        self._recorder = Recorder(self._native, limits, precision)
        self.experts = Experts(self._recorder)
        self.recurrent = Recurrent(self._recorder)
        self.latent = Latent(self._recorder)
        self.adapters = self._adapters = Adapters(limits)
        self.ranks = self._ranks = Ranks(self, self._recorder, peers)

    def run(self, chunks: Sequence[Chunk]) -> list[Pick | None]:
        if not self._recorder.interludes:
            self._limits.check(chunks)
            return picks_of(chunks, self._native.run(native_chunks(chunks, self._adapters.by_slot)))
        step = self._open(chunks)
        self._recorder.replay(step, range(self._native.size()), self._recorder.interludes)
        return [None] * len(chunks) if self._ranks.sends else picks_of(chunks, step.outcomes())

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Tensor:
        self._limits.vocab_size = min(self._limits.vocab_size, table.outputs)
        return self._embed(table, scale, by_position=False)

    def embed_positions(self, table: PackedMatrix) -> Tensor:
        self._limits.positions = min(self._limits.positions, table.outputs)
        return self._embed(table, 1.0, by_position=True)

    def given(self, width: int, *, exact: bool = False) -> Tensor:
        memory = private_memory(self._limits.tokens * width * torch.float32.itemsize)
        return torch.frombuffer(memory, dtype=torch.float32).view(-1, width)

    def matmul(
        self, x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, add_to: Tensor | None = None
    ) -> Tensor:
        recorder, rows = self._recorder, self._recorder.rows_of(x)
        out = recorder.new(rows, weight.outputs) if add_to is None else add_to
        self._native.matmul(
            rows,
            recorder.activations(x, rows, weight.inputs),
            recorder.matrix(weight),
            recorder.vector(bias, weight.outputs),
            add_to is not None,
            recorder.activations(out, rows, weight.outputs),
        )
        return out

    def rms_norm(
        self, x: Tensor, weight: Tensor | None, epsilon: float, *, span: int | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        return self._norm(x, weight, None, epsilon, span or x.shape[-1], add_to, centered=False)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        return self._norm(x, weight, bias, epsilon, x.shape[-1], None, centered=True)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        recorder, rows, width = self._recorder, self._recorder.rows_of(x), x.shape[-1]
        out = recorder.new(rows, width)
        self._native.activate(
            rows,
            recorder.activations(x, rows),
            _native.Activation[kind.upper()],
            recorder.activations(times, rows, width),
            recorder.activations(out, rows),
        )
        return out

    def add(self, x: Tensor, y: Tensor | float) -> Tensor:
        return self._combine(x, y, multiply=False)

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        return self._combine(x, y, multiply=True)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[-1] for part in parts]
        out = self._recorder.new(self._recorder.rows_of(parts[0]), sum(widths))
        for part, columns in zip(parts, out.split_with_sizes(widths, dim=1), strict=True):
            self._combine(part, 1.0, multiply=True, out=columns)
        return out

    def scale_by_position(self, x: Tensor, period: int, factor: float) -> Tensor:
        require(period > 0, "a period must be positive")
        scales = self._recorder.new(Rows.TOKENS, 1)
        self._native.position_scales(period, factor, self._recorder.tokens(scales))
        return self.multiply(x, scales)

    def rope_angles(self, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        count, size = frequencies.shape[-1], frequencies.numel()
        out = self._recorder.new(Rows.TOKENS, 2 * count)
        self._native.rope_angles(
            self._recorder.vector(frequencies.flatten(), size), size // count, scale, self._recorder.tokens(out)
        )
        return out

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> None:
        require(x.shape[-1] % head_dim == 0, "a row must hold whole heads")
        self._native.rope(self._recorder.tokens(x), self._angles(angles, head_dim), head_dim)

    def rope_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor | None, cache: KVPages
    ) -> None:
        kv_width = cache.data.shape[1] * cache.head_dim
        self._native.rope_and_store(
            self._queries(queries, cache),
            self._recorder.tokens(keys, kv_width),
            self._recorder.tokens(values, kv_width),
            self._angles(angles, cache.head_dim),
            kv_pages(self._recorder, cache, stores=True),
        )

    def attend(
        self,
        queries: Tensor,
        cache: KVPages,
        scale: float,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        require(scale > 0 and (softcap is None or softcap > 0), "attention's scale and softcap must be positive")
        out = self._recorder.new(Rows.TOKENS, queries.shape[-1])
        self._native.attend(
            self._queries(queries, cache),
            kv_pages(self._recorder, cache, stores=False),
            scale,
            softcap or 0,
            self._recorder.vector(sinks, queries.shape[-1] // cache.head_dim),
            self._recorder.tokens(out),
        )
        return out

    def keep_sampled(self, x: Tensor) -> Tensor:
        out = self._recorder.new(Rows.SAMPLES, x.shape[-1])
        self._native.keep_sampled(self._recorder.tokens(x), self._recorder.activations(out, Rows.SAMPLES))
        return out

    def sample(self, x: Tensor, head: PackedMatrix, bias: Tensor | None = None, softcap: float | None = None) -> None:
        require(softcap is None or softcap > 0, "a softcap must be positive")
        self._limits.vocab_size = min(self._limits.vocab_size, head.outputs)
        self._native.sample(
            self._recorder.activations(x, Rows.SAMPLES, head.inputs),
            self._recorder.matrix(head),
            self._recorder.vector(bias, head.outputs),
            softcap or 0,
            self._logits(head),
        )

    def guess(self, x: Tensor, head: PackedMatrix, token_ids: Tensor | None = None) -> None:
        recorder = self._recorder
        rows, ids = recorder.activations(x, Rows.SAMPLES, head.inputs), recorder.vector(token_ids, head.outputs)
        self._limits.guesses = True
        self._native.guess(rows, recorder.matrix(head), ids, self._logits(head))

    def _open(self, chunks: Sequence[Chunk]) -> _native.OpenStep:
        self._limits.check(chunks)
        step = _native.OpenStep(native_chunks(chunks, self._adapters.by_slot))
        self._ranks.begin(chunks)
        return step

    def _logits(self, head: PackedMatrix) -> _native.Activations:
        logits = self._recorder.buffers.take(_native.SLICE_ROWS, head.outputs)
        return _native.Activations(logits.data_ptr(), head.outputs, head.outputs)

    def _embed(self, table: PackedMatrix, scale: float, *, by_position: bool) -> Tensor:
        out = self._recorder.new(Rows.TOKENS, table.inputs)
        self._native.embed(self._recorder.matrix(table), by_position, scale, self._recorder.tokens(out))
        return out

    def _norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
        span: int,
        add_to: Tensor | None,
        *,
        centered: bool,
    ) -> Tensor:
        recorder, rows, width = self._recorder, self._recorder.rows_of(x), x.shape[-1]
        require(span > 0 and width % span == 0, "a row must hold whole spans")
        weight_size = span if weight is None or len(weight) == span else width
        out = recorder.new(rows, width) if add_to is None else add_to
        self._native.norm(
            rows,
            recorder.activations(x, rows),
            span,
            centered,
            epsilon,
            recorder.vector(weight, weight_size),
            recorder.vector(bias, weight_size),
            weight_size,
            add_to is not None,
            recorder.activations(out, rows, width),
        )
        return out

    def _combine(self, x: Tensor, y: Tensor | float, *, multiply: bool, out: Tensor | None = None) -> Tensor:
        recorder, rows, width = self._recorder, self._recorder.rows_of(x), x.shape[-1]
        y = y if isinstance(y, Tensor) else torch.tensor([y], dtype=torch.float32)
        require(y.shape[-1] in (1, width), f"expected rows of 1 or {width}, not of {y.shape[-1]}")
        other = (
            _native.Activations(recorder.vector(y, len(y)), 0, len(y))
            if y.dim() == 1
            else recorder.activations(y, rows)
        )
        out = recorder.new(rows, width) if out is None else out
        self._native.combine(rows, recorder.activations(x, rows), other, multiply, recorder.activations(out, rows))
        return out

    def _angles(self, angles: Tensor | None, head_dim: int) -> _native.Activations:
        require(angles is None or angles.shape[-1] <= head_dim, "there are more angles than a head can use")
        return self._recorder.tokens(angles)

    def _queries(self, queries: Tensor, cache: KVPages) -> _native.Activations:
        kv_width = cache.data.shape[1] * cache.head_dim
        require(queries.shape[-1] % kv_width == 0, "each KV head needs the same number of query heads")
        return self._recorder.tokens(queries)
