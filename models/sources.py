"""Matches the parts of a model's weights with a checkpoint's tensors, and copies them a piece at a time."""

import math
import mmap
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from greenroom.models.dummy import DummyShards, DummyTensor
from greenroom.models.parts import Part, scratch
from greenroom.models.quantized.catalog import Catalog
from greenroom.models.quantized.codings import Codings, PartCoding, common_coding
from greenroom.models.quantized.sources import CodedSource
from greenroom.models.shards import Shards, StoredTensor
from greenroom.models.weights import Matrix, Weight

PIECE_BYTES = 2 << 20  # Small enough to be still in cache when it is packed.


class Source(NamedTuple):
    """One of the checkpoint's tensors, or one slice of it, and where it goes."""

    part: Part
    tensor: StoredTensor | DummyTensor
    weight: Weight
    first_row: int

    @property
    def tensors(self) -> dict[str, StoredTensor | DummyTensor]:
        return {self.part.name: self.tensor}

    def pieces(self) -> Iterator["Piece"]:
        """A view needs all of its tensor at once. Of anything else, the rows that are kept are read a few at a time."""
        row_elements = self.weight.row_elements
        for kept, _ in self.weight.kept(self.first_row, self.part.count_rows(row_elements)):
            if self.part.view:
                yield Piece(self, 0, math.prod(self.part.selected_shape))
                return
            for row in range(kept.start, kept.stop, self.piece_rows):
                yield Piece(self, row * row_elements, min(self.piece_rows, kept.stop - row) * row_elements)

    @property
    def piece_rows(self) -> int:
        return max(1, PIECE_BYTES // (self.weight.row_elements * self.tensor.element_bytes))


class Piece(NamedTuple):
    source: Source
    first_element: int
    elements: int

    @property
    def size_bytes(self) -> int:
        return self.elements * self.source.tensor.element_bytes

    def copy(self, buffer: mmap.mmap) -> None:
        part, tensor, weight, first_row = self.source
        start = (part.index or 0) * math.prod(part.selected_shape) + self.first_element
        values = tensor.read(start, self.elements, buffer)
        if part.view:
            values = part.view(weight.viewable(values.view(part.selected_shape)))
            values = values.reshape(part.count_rows(weight.row_elements), weight.row_elements)
        values = values.view(-1, weight.row_elements)
        for kept, place in weight.kept(first_row + self.first_element // weight.row_elements, len(values)):
            for rows in torch.split(values[kept], self.source.piece_rows):
                weight.fill(rows if rows.is_contiguous() else scratch(rows.shape, rows.dtype).copy_(rows), place)
                place += len(rows)


def find_sources(
    weights: Iterable[Weight], shards: Shards | DummyShards, catalog: Catalog | None = None
) -> Iterator[Source | CodedSource]:
    for weight in weights:
        yield from _sources_of(weight, weight.parts, shards, catalog)


def copy_all(
    sources: Iterable[Source | CodedSource], threads: int, budget_bytes: int, on_progress: Callable[[float], None]
) -> None:
    """Each thread holds a piece, and perhaps a rearranged copy. So large pieces get fewer threads."""
    pieces: list[Piece | CodedSource] = [piece for source in sources for piece in source.pieces()]
    buffer_bytes = max(piece.size_bytes for piece in pieces)
    worker = threading.local()

    def start_worker() -> None:
        worker.buffer = mmap.mmap(-1, buffer_bytes, flags=mmap.MAP_PRIVATE)

    pool = ThreadPoolExecutor(max(1, min(threads, budget_bytes // (2 * buffer_bytes))), initializer=start_worker)
    try:
        for done, _ in enumerate(pool.map(lambda piece: piece.copy(worker.buffer), pieces), 1):
            on_progress(done / len(pieces))
    finally:
        pool.shutdown(cancel_futures=True)


def find_codings(
    weights: Iterable[Weight], shards: Shards | DummyShards, catalog: Catalog, *, keep_float16: bool
) -> Codings:
    """A quantized part is left out, and so is expanded, if its view needs values or its experts are coded unalike."""
    stacks: dict[str, list[list[Source | CodedSource]]] = defaultdict(list)
    for weight in weights:
        for part in weight.parts if isinstance(weight, Matrix) else ():
            stacks[part.name].append(list(_sources_of(weight, [part], shards, catalog)))
    codings = {}
    for name, experts in stacks.items():
        sources = [source for expert in experts for source in expert]
        if all(isinstance(x, CodedSource) and x.part.layout for x in sources):
            codings[name] = common_coding(
                [[x.matrix for x in expert if isinstance(x, CodedSource)] for expert in experts]
            )
        elif keep_float16 and all(isinstance(x, Source) and x.tensor.dtype == "F16" for x in sources):
            codings[name] = PartCoding("float16")
    return {name: coding for name, coding in codings.items() if coding}


def _sources_of(
    weight: Weight, parts: Sequence[Part], shards: Shards | DummyShards, catalog: Catalog | None
) -> Iterator[Source | CodedSource]:
    first_row = 0
    for part in _as_stored(parts, catalog or shards):
        if catalog and isinstance(weight, Matrix) and (matrix := catalog.find(part)):
            yield CodedSource(part, matrix, weight, first_row)
        else:
            yield Source(part, shards.find(part.name, part.shape, part.dtypes), weight, first_row)
        first_row += part.count_rows(weight.row_elements)
    rows = sum(part.count_rows(weight.row_elements) for part in parts)
    assert first_row == rows, f"the spellings of {parts[0].name} differ in size"


def _as_stored(parts: Iterable[Part], names: Shards | DummyShards | Catalog) -> Iterator[Part]:
    """If no spelling is there, the first is the one that is reported missing."""
    for part in parts:
        others = [] if part.name in names else list(_as_stored(part.otherwise, names))
        yield from others if any(other.name in names for other in others) else [part]
