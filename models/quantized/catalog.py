"""A checkpoint's quantized matrices, found by the names that they have when they are plain."""

from greenroom.models.dummy import DummyShards
from greenroom.models.parts import Part
from greenroom.models.quantized.dummy import find_dummy
from greenroom.models.quantized.format import Format
from greenroom.models.quantized.matrices import CodedMatrix
from greenroom.models.quantized.site import Site
from greenroom.models.shards import Shards


class Catalog:
    def __init__(self, format: Format, shards: Shards | DummyShards) -> None:
        self._format, self._shards = format, shards
        self._found: dict[tuple[str, int | None], CodedMatrix | None] = {}  # Finding one reads some of its tensors.

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._shards or self.codes_name(name) in self._shards)

    def codes_name(self, name: str) -> str:
        return self._format.codes_name(name)

    def find(self, part: Part) -> CodedMatrix | None:
        """None if it isn't quantized."""
        if (key := (part.name, part.index)) not in self._found:
            self._found[key] = self._look_up(part) if len(part.selected_shape) == 2 else None
        return self._found[key]

    def _look_up(self, part: Part) -> CodedMatrix | None:
        outputs, inputs = part.outputs_and_inputs
        if isinstance(self._shards, DummyShards):
            return find_dummy(self._format.recipe(), part.name, part.index or 0, inputs)
        experts = None if part.index is None else part.shape[0]
        transposed = bool(part.layout and part.layout.transposed)
        return self._format.find(Site(self._shards, part.name, outputs, inputs, transposed, experts, part.index or 0))
