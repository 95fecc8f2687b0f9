"""All that models and the executor know of the hardware."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import Operations, PackedMatrix, WeightFormat
from greenroom.kernels.operations.codes import CodedRows
from greenroom.kernels.step import Chunk, Pick
from greenroom.messages.model import DeviceName, Precision, Quantization

if TYPE_CHECKING:
    from greenroom.kernels.peers import Peers

Picks = list[Pick | None]  # One for each chunk. It is None unless the chunk has `sampling` or `targets`.
Routine = Callable[[], Tensor]  # Runs some operations. Their result lasts until another routine runs.


class DeviceError(Exception):
    """The device has failed, and this process can run nothing more on it."""


class Launcher(Protocol):
    def prepare(self) -> None:
        """Does all that a first step would wait for, such as compiling. It writes nothing to the cache."""

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        """Starts a step, and returns what waits for its picks. Steps run in order, however many are under way.

        Raises `ValueError` for a bad chunk, before anything has run. The chunks aren't read after it returns.
        """


class Program(Operations, Launcher, Protocol):
    """A model is called on it once, and it replays those operations for each step."""


class Routines(Operations, Protocol):
    """Records operations too, but for a model that computes on the host between them, and so calls each part itself.

    Its inputs are tensors of the caller's, with a row for each token that a step may have.
    """

    limits: StepLimits
    place: torch.device  # Of activations, as is the next.
    dtype: torch.dtype

    def cut(self, result: Tensor) -> Routine:
        """Makes a routine of the operations since the last cut."""

    def prepare(self) -> None:
        """As a launcher's."""

    def begin(self, chunks: Sequence[Chunk]) -> None:
        """Sets the step that routines run on. Raises `ValueError` for a bad chunk.

        With cross attention, it is a routine that raises for bad pages, and only for those that it would touch.
        """

    def finish(self) -> Picks:
        """Waits for the picks of the routine that sampled."""


class Memory(Protocol):
    tensor: Tensor  # Bytes.

    def commit(self, threads: int, on_progress: Callable[[float], None]) -> None:
        """Makes all of a new memory zero, and ready to be filled."""

    def warm_up(self) -> None:
        """Spares the first step its page faults."""

    def will_write(self, offset_bytes: int, size_bytes: int) -> None:
        """A hint, which changes no byte."""

    def close(self) -> None:
        """Finishes all writes and unmaps the memory. No view of it may be used afterwards."""


class Gauge(NamedTuple):
    free_bytes: int
    total_bytes: int


class Store(Protocol):
    """Where a device's memory comes from."""

    lasting: bool  # Whether memory can belong to a descriptor, and so outlive a process. If not, only `allocate` works.

    def gauge(self) -> Gauge | None:
        """None if the memory is the host's."""

    def allocate(self, size_bytes: int) -> Memory:
        """At least so much, for this process alone."""

    def create(self, name: str, size_bytes: int) -> int:
        """Returns a descriptor."""

    def map(self, fd: int, size_bytes: int, *, writable: bool) -> Memory:
        """The size is that which it was created with."""

    def seal(self, fd: int) -> None:
        """Forbids all later writing, as far as that can be done. Nothing may have it mapped as writable."""


class Device(Protocol):
    name: DeviceName
    store: Store
    place: torch.device
    path: str  # Which kernels run on which chip, such as "avx2".
    build: str  # Changes whenever the arithmetic or the packed layout may have.
    precisions: tuple[Precision, ...]  # Those that its weights and its cache can have, the smallest first.
    quantizations: tuple[Quantization, ...]
    widens_float16: bool = False  # Whether a matrix may be float16 in a program of any precision.

    def packed_bytes(self, outputs: int, inputs: int, format: WeightFormat) -> int:
        """The size of a packed matrix, with its padding."""

    def pack_rows(self, rows: Tensor | CodedRows, target: PackedMatrix, first_output: int) -> None:
        """Packs some contiguous rows, which are on the host. Several threads may call it at once.

        They are coded just if the target's format is a `Coding`.
        """

    def pack_order(self, order: Tensor, target: PackedMatrix) -> None:
        """Gives a reordered matrix the input that each of its columns multiplies, as integers on the host."""

    def widen_vector(self, source: Tensor, target: Tensor) -> None:
        """Copies a contiguous vector from the host, as float32."""

    def program(
        self, limits: StepLimits, precision: Precision, threads: int, progress: memoryview, peers: "Peers | None" = None
    ) -> Program:
        """`progress` is 8 bytes of a counter that rises while a step is computed, however long the step is."""

    def routines(
        self, limits: StepLimits, precision: Precision, threads: int, progress: memoryview, peers: "Peers | None" = None
    ) -> Routines:
        """The arguments are those of `program`."""
