"""Running a tower's layers on whole pieces. Their keys and values are scratch, and never reach the arena."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from greenroom.kernels.device import Device, Routine
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.step import Chunk
from greenroom.messages.media import Span
from greenroom.messages.model import Precision, pages_for
from greenroom.models.cache import Cache

Stretch = Callable[..., list[Tensor]]  # For each input it takes a list of [row, column], with one for each piece.


class Input(NamedTuple):
    width: int
    exact: bool = False  # As in `Operations.given`.


class Studio:
    """Every row of a piece sees all the others, and its position is its number within the piece."""

    def __init__(
        self, device: Device, precision: Precision, scratch: Cache, *, rows: int, threads: int, progress: memoryview
    ) -> None:
        self._pages = pages_for(rows)
        self._limits = StepLimits(tokens=rows, positions=rows, seats=self._pages)  # Each piece takes a page at least.
        self._routines = device.routines(self._limits, precision, threads, progress)
        self._memory = device.store.allocate(self._pages * scratch.page_bytes)
        scratch.memory = self._memory.tensor[: self._pages * scratch.page_bytes]

    def record(self, issue: Callable[..., Tensor], *inputs: Input) -> Stretch:
        """`issue` is called once, with the operations and then activations for each input."""
        given = [self._routines.given(width, exact=exact) for width, exact in inputs]
        routine = self._routines.cut(issue(self._routines, *given))

        def run(*columns: Sequence[Tensor]) -> list[Tensor]:
            pieces = list(zip(*columns, strict=True))
            return [result for batch in self._batches(pieces) for result in self._run(routine, given, batch)]

        return run

    def prepare(self) -> None:
        self._routines.prepare()

    def _batches(self, pieces: list[tuple[Tensor, ...]]) -> Iterator[list[tuple[Tensor, ...]]]:
        batch: list[tuple[Tensor, ...]] = []
        for piece in pieces:
            lengths = [len(other[0]) for other in (*batch, piece)]
            if batch and (sum(lengths) > self._limits.tokens or sum(map(pages_for, lengths)) > self._pages):
                yield batch
                batch = []
            batch.append(piece)
        yield from [batch] if batch else []

    def _run(self, routine: Routine, given: list[Tensor], pieces: list[tuple[Tensor, ...]]) -> list[Tensor]:
        lengths = [len(piece[0]) for piece in pieces]
        chunks = []
        for rows, stop in zip(lengths, accumulate(map(pages_for, lengths)), strict=True):
            tables = [range(stop - pages_for(rows), stop)] * self._limits.cache_groups
            chunks.append(Chunk([0] * rows, 0, tables, None, spans=[Span(0, rows, whole=True)]))
        self._routines.begin(chunks)
        for piece, stop in zip(pieces, accumulate(lengths), strict=True):
            for target, source in zip(given, piece, strict=True):
                target[stop - len(source) : stop] = source
        return [rows.clone() for rows in routine()[: sum(lengths)].split_with_sizes(lengths)]
