"""A decoder that reads media: a tower's rows take the place of the placeholders' embeddings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.step import Chunk
from greenroom.models.family import Traits
from greenroom.models.layers.decoder import Baggage, Decoder, Layer
from greenroom.models.layers.protocols import Shared
from greenroom.models.towers.tower import Encodings, Tower, encoded_rows


class Inlet:
    """Activations that the host writes. A row that it leaves alone in a step holds `blank`."""

    _rows: Tensor

    def __init__(self, width: int, *, blank: float = 0.0, exact: bool = False) -> None:
        self._width, self._blank, self._exact = width, blank, exact
        self._written: list[slice] = []

    def __call__(self, ops: Operations) -> Tensor:
        """Once in a pass. Layers that all want it ask through `Shared`."""
        self._rows = ops.given(self._width, exact=self._exact)
        return self._rows.fill_(self._blank) if self._blank else self._rows

    def write(self, values_by_rows: Iterable[tuple[slice, Tensor | float]]) -> None:
        while self._written:
            self._rows[self._written.pop()] = self._blank
        for rows, values in values_by_rows:
            self._written.append(rows)
            self._rows[rows] = values


@dataclass
class _Topped:
    """A layer whose output has rows added to it."""

    layer: Layer
    addend: Callable[[Operations], Tensor]

    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        hidden, addend = self.layer(ops, hidden, shared, last=last), shared(self.addend)
        return ops.add(hidden, ops.keep_sampled(addend) if last else addend)


class PerceivingDecoder(Decoder):
    """It takes over all the parts of `text`. Every step runs the same operations, so CUDA graphs serve media too.

    An encoded row is as wide as the hidden state, and as wide again for each of `added_after`. Those further columns
    are added to the outputs of the layers that it numbers.
    """

    def __init__(self, text: Decoder, tower: Tower, traits: Traits, *, added_after: Sequence[int] = ()) -> None:
        vars(self).update(vars(text))
        self.tower, self.traits = tower, traits
        self._width = self.embedding.row_elements
        self._is_text = Inlet(1, blank=1.0)
        self._inlets = [Inlet(self._width) for _ in range(1 + len(added_after))]
        for layer, inlet in zip(added_after, self._inlets[1:], strict=True):
            self.blocks[layer] = _Topped(self.blocks[layer], inlet)
            self.baggage.append(Baggage(inlet, self._width, layer + 1))

    def embed(self, ops: Operations) -> Tensor:
        return ops.add(ops.multiply(super().embed(ops), self._is_text(ops)), self._inlets[0](ops))

    def feed(self, chunks: Sequence[Chunk], encodings: Encodings) -> None:
        if not self.share.is_first:
            return
        encoded = list(encoded_rows(chunks, encodings))
        self._is_text.write((rows, 0.0) for rows, _ in encoded)
        for part, inlet in enumerate(self._inlets):
            inlet.write((rows, values.narrow(1, part * self._width, self._width)) for rows, values in encoded)
