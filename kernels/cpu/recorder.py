"""What every launcher needs: memory for its result, and its tensors as the native side takes them, checked."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu._native import Rows
from greenroom.kernels.cpu.buffers import Buffers
from greenroom.kernels.cpu.packing import native_matrix
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import PackedMatrix
from greenroom.messages.model import Precision

Interlude = tuple[int, Callable[[], None]]  # It follows so many native operations.


class Recorder:
    def __init__(self, native: _native.Program, limits: StepLimits, precision: Precision) -> None:
        self.native = native
        self.limits = limits
        self.precision = precision
        self.buffers = Buffers()
        self._rows_by_storage: dict[int, Rows] = {}
        self._kept_alive: list[Tensor] = []
        self.interludes: list[Interlude] = []

    def interpose(self, work: Callable[[], None]) -> None:
        """Has each pass return to Python here."""
        self.interludes.append((self.native.size(), work))

    def replay(self, step: _native.OpenStep, operations: range, interludes: Sequence[Interlude]) -> None:
        done = operations.start
        for place, work in interludes:
            self.native.run_some(step, done, place)
            work()
            done = place
        self.native.run_some(step, done, operations.stop)

    def new(self, rows: Rows, width: int) -> Tensor:
        """Activations with room for the largest step. Each run uses the rows that it needs."""
        tensor = self.buffers.take(self.limits.tokens, width)
        self._rows_by_storage[tensor.data_ptr()] = rows
        return tensor

    def rows_of(self, x: Tensor) -> Rows:
        """A tensor that came from outside the program has a row for each token."""
        rows = self._rows_by_storage.get(x.untyped_storage().data_ptr())
        if rows is None:
            self.keep_alive(x)
            return Rows.TOKENS
        return rows

    def activations(self, x: Tensor | None, rows: Rows, width: int | None = None) -> _native.Activations:
        """None becomes a null pointer."""
        if x is None:
            return _native.Activations(0, 0, 0)
        require(x.dtype == torch.float32 and x.dim() == 2, "activations are a float32 matrix")
        (height, columns), (row_stride, column_stride) = x.shape, x.stride()
        require(column_stride == 1 and row_stride >= columns > 0, "a row of activations must be contiguous")
        require(self.rows_of(x) is rows, "rows for tokens and rows for samples can't be mixed")
        require(height >= self.limits.tokens, "activations need room for the largest step")
        require(width in (None, columns), f"expected rows of {width}, not of {columns}")
        return _native.Activations(x.data_ptr(), row_stride, columns)

    def tokens(self, x: Tensor | None, width: int | None = None) -> _native.Activations:
        return self.activations(x, Rows.TOKENS, width)

    def vector(self, vector: Tensor | None, size: int) -> int:
        """Its address, or 0 for None."""
        if vector is None:
            return 0
        require(vector.dtype == torch.float32 and vector.is_contiguous(), "a vector is contiguous float32")
        require(vector.shape == (size,), f"expected a vector of {size}")
        return self.keep_alive(vector)

    def matrix(self, matrix: PackedMatrix) -> _native.Matrix:
        self.keep_alive(matrix.data)
        return native_matrix(matrix, self.precision)

    def keep_alive(self, tensor: Tensor) -> int:
        """Its address, which is all that the native program holds."""
        self._kept_alive.append(tensor)
        return tensor.data_ptr()
