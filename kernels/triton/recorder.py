"""What every launcher uses: buffers, checks of its arguments, the step's inputs, and the lists of launches.

A launcher runs once. Its kernel then serves every step, so it must take all that varies from `inputs`, and write
nothing for rows that the step doesn't have. Warm-up runs each launch on a step with no rows at all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.triton.buffers import Buffers
from greenroom.kernels.triton.chips import Chip
from greenroom.kernels.triton.inputs import Inputs
from greenroom.kernels.triton.packing import Matrix, unpacked
from greenroom.kernels.triton.sizes import Rows, Size, ladder

Grid = tuple[int, ...]
Kernel = Any  # A function under `triton.jit`.

# Left to itself, the compiler would choose for each tile which `a * b + c` to round only once.
_EXACT = {"enable_fp_fusion": False}
_LEAST_CHUNKS = 32  # However few the seats, as a check of the kernels runs chunks that have none.


class Activations(NamedTuple):
    """As a kernel takes them. Row r starts at `data + r * stride`, and `rows` points to how many the step has."""

    data: Tensor
    stride: int
    rows: Tensor


class Launch(NamedTuple):
    kernel: Kernel
    grid: Grid
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # The kernel's keyword arguments, and the compiler's.

    def run(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options, **_EXACT)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options, **_EXACT)


class Call(NamedTuple):
    """Work that torch queues, such as an exchange with other ranks."""

    run: Callable[[], None]


Work = Launch | Call


class Recorder:
    def __init__(self, limits: StepLimits, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        require(min(limits.tokens, limits.positions) > 0, "sizes must be positive")
        limits.chunks = max_chunks = min(limits.tokens, max(limits.seats or limits.tokens, _LEAST_CHUNKS))
        self.limits = limits
        self.dtype = dtype
        self.device = device
        self.chip = chip
        self.inputs = Inputs(limits, max_chunks, device)
        self.sizes = ladder(limits.tokens, max_chunks)
        self.launches: dict[Size, list[Work]] = {size: [] for size in self.sizes}
        self._buffers = Buffers(device)
        self._rows_by_storage: dict[int, Rows] = {}

    def launch(self, kernel: Kernel, grid: Callable[[Size], Grid], *arguments: Any, **options: Any) -> None:
        """Records a launch whose grid alone depends on the step's size."""
        arguments = self.unleased(arguments)
        for size in self.sizes:
            self._append(size, kernel, grid(size), arguments, options)

    def launch_in(self, size: Size, kernel: Kernel, grid: Grid, *arguments: Any, **options: Any) -> None:
        """Records a launch for one of the `sizes`, so that each can have its own tiles.

        Triton compiles again for each keyword value, and for each integer as it is 1, a multiple of 16 or neither.
        """
        self._append(size, kernel, grid, self.unleased(arguments), options)

    def call_in(self, size: Size, work: Callable[[], None]) -> None:
        """Records what a graph can capture. The tensors that it keeps must be unleased."""
        self.launches[size].append(Call(work))

    def new(self, rows: Rows, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Activations, at the model's precision unless another is named."""
        tensor = self.scratch((self.limits.tokens, width), dtype or self.dtype)
        self._rows_by_storage[tensor.data_ptr()] = rows
        return tensor

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that holds anything at first, and goes to later operations once the tensor has died."""
        return self._buffers.take(shape, dtype)

    def rows_of(self, x: Tensor) -> Rows:
        """A tensor that came from outside the program has a row for each token."""
        return self._rows_by_storage.get(x.untyped_storage().data_ptr(), Rows.TOKENS)

    def activations(self, x: Tensor, rows: Rows, width: int | None = None) -> Activations:
        require(x.dim() == 2 and x.device.type == self.device.type, "activations are a matrix on the device")
        (height, columns), (row_stride, column_stride) = x.shape, x.stride()
        require(column_stride == 1 and row_stride >= columns > 0, "a row of activations must be contiguous")
        require(self.rows_of(x) is rows, "rows for tokens and rows for samples can't be mixed")
        require(height >= self.limits.tokens, "activations need room for the largest step")
        require(width in (None, columns), f"expected rows of {width}, not of {columns}")
        require(self.limits.tokens * row_stride < 2**31, "a step's activations are too large for 32-bit offsets")
        return Activations(x, row_stride, self.inputs.count(rows))

    def tokens(self, x: Tensor, width: int | None = None) -> Activations:
        return self.activations(x, Rows.TOKENS, width)

    def vector(self, vector: Tensor | None, size: int) -> Tensor | None:
        """One that was computed on the host, as RoPE's frequencies are, is copied to the device."""
        if vector is None:
            return None
        require(vector.dtype == torch.float32 and vector.is_contiguous(), "a vector is contiguous float32")
        require(vector.shape == (size,), f"expected a vector of {size}")
        return vector.to(self.device)

    def matrix(self, matrix: PackedMatrix) -> Matrix:
        require(matrix.data.device.type == self.device.type, "a matrix must be on the device")
        return unpacked(matrix)

    def _append(self, size: Size, kernel: Kernel, grid: Grid, arguments: tuple[Any, ...], options: Any) -> None:
        if all(grid):
            self.launches[size].append(Launch(kernel, grid, arguments, options))

    def unleased(self, value: Any) -> Any:
        """Its tensors, as ones that a launch can keep without holding up the reuse of their buffers."""
        if isinstance(value, tuple):
            members = map(self.unleased, value)
            return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
        return self._buffers.unleased(value) if isinstance(value, Tensor) else value
