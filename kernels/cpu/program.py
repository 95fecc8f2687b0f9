"""The launchers. Each checks its shapes and appends to a native program, which `run` replays with no Python in it."""

import ctypes
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu._native import Rows
from greenroom.kernels.cpu.buffers import Buffers
from greenroom.kernels.cpu.packing import PRECISIONS, STORED_DTYPES, native_matrix, require
from greenroom.kernels.operations import KVPages, Operations, PackedMatrix
from greenroom.kernels.step import INT32_MAX, NOT_FINITE, Chunk, Pick, StepLimits
from greenroom.messages.sampling import Logprobs, Sampling


class Program(Operations):
    """Records operations. Their tensors have room for the largest step, and each run uses the rows that it needs."""

    def __init__(self, path: str, limits: StepLimits, threads: int, progress: memoryview) -> None:
        require(min(threads, limits.tokens, limits.positions) > 0, "sizes must be positive")
        self._progress = ctypes.c_uint64.from_buffer(progress)
        self._native = _native.Program(path, threads, ctypes.addressof(self._progress))
        self._limits = limits
        self._buffers = Buffers()
        self._rows_by_storage: dict[int, Rows] = {}
        self._kept_alive: list[Tensor] = []  # The native program holds only their addresses.

    def run(self, chunks: Sequence[Chunk]) -> list[Pick | None]:
        self._limits.check(chunks)
        outcomes = iter(self._native.run([_native_chunk(chunk) for chunk in chunks]))
        return [_pick(list(islice(outcomes, chunk.sampled_rows))) for chunk in chunks]

    def embed(self, table: PackedMatrix) -> Tensor:
        self._limits.vocab_size = min(self._limits.vocab_size, table.outputs)
        out = self._new(Rows.TOKENS, table.inputs)
        self._native.embed(self._matrix(table), self._activations(out, Rows.TOKENS))
        return out

    def matmul(
        self, x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, add_to: Tensor | None = None
    ) -> Tensor:
        rows = self._rows_of(x)
        out = self._new(rows, weight.outputs) if add_to is None else add_to
        self._native.matmul(
            rows,
            self._activations(x, rows, weight.inputs),
            self._matrix(weight),
            0 if bias is None else self._vector(bias, weight.outputs),
            add_to is not None,
            self._activations(out, rows, weight.outputs),
        )
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = self._rows_of(x), x.shape[-1]
        out = self._new(rows, width)
        self._native.rms_norm(
            rows, self._activations(x, rows), self._vector(weight, width), epsilon, self._activations(out, rows)
        )
        return out

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        rows, width = self._rows_of(gate), gate.shape[-1]
        out = self._new(rows, width)
        self._native.silu_gate(
            rows, self._activations(gate, rows), self._activations(up, rows, width), self._activations(out, rows)
        )
        return out

    def rope_angles(self, frequencies: Tensor) -> Tensor:
        out = self._new(Rows.TOKENS, 2 * len(frequencies))
        self._native.rope_angles(self._vector(frequencies, len(frequencies)), self._activations(out, Rows.TOKENS))
        return out

    def rope_and_store(self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor, cache: KVPages) -> None:
        kv_width = cache.data.shape[1] * cache.head_dim
        self._native.rope_and_store(
            self._queries(queries, cache),
            self._activations(keys, Rows.TOKENS, kv_width),
            self._activations(values, Rows.TOKENS, kv_width),
            self._activations(angles, Rows.TOKENS, cache.head_dim),
            self._pages(cache),
        )

    def attend(self, queries: Tensor, cache: KVPages, scale: float) -> Tensor:
        require(scale > 0, "attention's scale must be positive")
        out = self._new(Rows.TOKENS, queries.shape[-1])
        self._native.attend(
            self._queries(queries, cache), self._pages(cache), scale, self._activations(out, Rows.TOKENS)
        )
        return out

    def keep_sampled(self, x: Tensor) -> Tensor:
        out = self._new(Rows.SAMPLES, x.shape[-1])
        self._native.keep_sampled(self._activations(x, Rows.TOKENS), self._activations(out, Rows.SAMPLES))
        return out

    def sample(self, x: Tensor, head: PackedMatrix) -> None:
        self._limits.vocab_size = min(self._limits.vocab_size, head.outputs)
        logits = self._buffers.take(_native.SLICE_ROWS, head.outputs)
        self._native.sample(
            self._activations(x, Rows.SAMPLES, head.inputs),
            self._matrix(head),
            _native.Activations(logits.data_ptr(), head.outputs, head.outputs),
        )

    def _new(self, rows: Rows, width: int) -> Tensor:
        tensor = self._buffers.take(self._limits.tokens, width)
        self._rows_by_storage[tensor.data_ptr()] = rows
        return tensor

    def _rows_of(self, x: Tensor) -> Rows:
        """A tensor that came from outside the program has a row for each token."""
        rows = self._rows_by_storage.get(x.untyped_storage().data_ptr())
        if rows is None:
            self._kept_alive.append(x)
            return Rows.TOKENS
        return rows

    def _activations(self, x: Tensor, rows: Rows, width: int | None = None) -> _native.Activations:
        require(x.dtype == torch.float32 and x.dim() == 2, "activations are a float32 matrix")
        (height, columns), (row_stride, column_stride) = x.shape, x.stride()
        require(column_stride == 1 and row_stride >= columns > 0, "a row of activations must be contiguous")
        require(self._rows_of(x) is rows, "rows for tokens and rows for samples can't be mixed")
        require(height >= self._limits.tokens, "activations need room for the largest step")
        require(width in (None, columns), f"expected rows of {width}, not of {columns}")
        return _native.Activations(x.data_ptr(), row_stride, columns)

    def _queries(self, queries: Tensor, cache: KVPages) -> _native.Activations:
        kv_width = cache.data.shape[1] * cache.head_dim
        require(queries.shape[-1] % kv_width == 0, "each KV head needs the same number of query heads")
        return self._activations(queries, Rows.TOKENS)

    def _vector(self, vector: Tensor, size: int) -> int:
        require(vector.dtype == torch.float32 and vector.is_contiguous(), "a vector is contiguous float32")
        require(vector.shape == (size,), f"expected a vector of {size}")
        self._kept_alive.append(vector)
        return vector.data_ptr()

    def _matrix(self, matrix: PackedMatrix) -> _native.Matrix:
        self._kept_alive.append(matrix.data)
        return native_matrix(matrix)

    def _pages(self, cache: KVPages) -> _native.KVPages:
        data, group, head_dim = cache[:3]
        pages, heads, elements = data.shape
        require(data.dtype in STORED_DTYPES and data[0].is_contiguous(), "a page is contiguous bfloat16 or float32")
        require(head_dim % 2 == 0 and elements == 2 * _native.PAGE_TOKENS * head_dim, "a page must fit an even head")
        require(group >= 0, "cache groups are numbered from 0")
        self._limits.pages = min(self._limits.pages, pages)
        self._limits.cache_groups = max(self._limits.cache_groups, group + 1)
        self._kept_alive.append(data)
        return _native.KVPages(data.data_ptr(), PRECISIONS[data.dtype], data.stride(0), group, heads, head_dim)


def _native_chunk(chunk: Chunk) -> _native.Chunk:
    sampling = None if chunk.sampling is None else _native_sampling(chunk, chunk.sampling)
    return _native.Chunk(chunk.tokens, chunk.start, chunk.pages, sampling, chunk.targets, chunk.target_top)


def _native_sampling(chunk: Chunk, sampling: Sampling) -> _native.Sampling:
    edits = None
    if chunk.allowed is not None or sampling.logit_bias or chunk.banned or chunk.counts:
        edits = _native.Edits(
            chunk.allowed,
            sampling.logit_bias,
            chunk.banned,
            list((chunk.counts or {}).items()),
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
    return _native.Sampling(
        sampling.seed,
        sampling.choice,
        sampling.temperature,
        min(sampling.top_k, INT32_MAX),
        sampling.top_p,
        sampling.min_p,
        -1 if sampling.top_logprobs is None else sampling.top_logprobs,
        edits,
    )


def _pick(outcomes: list[_native.Outcome]) -> Pick | None:
    if not outcomes:
        return None
    if any(outcome.token == NOT_FINITE for outcome in outcomes):
        return Pick(NOT_FINITE, None)
    last = outcomes[-1]
    scores = tuple(_logprobs(outcome.of_target) for outcome in outcomes if outcome.of_target)
    return Pick(last.token, _logprobs(last.of_token) if last.of_token else None, scores)


def _logprobs(logprobs: _native.Logprobs) -> Logprobs:
    return Logprobs(logprobs.chosen, tuple(logprobs.top), logprobs.rank)
