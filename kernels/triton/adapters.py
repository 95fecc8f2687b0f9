"""The slots for adapters."""

from collections.abc import Sequence

from greenroom.kernels.operations.adapters import AdapterSlots, PackedAdapter, Patch
from greenroom.messages.model import Precision


class Adapters(AdapterSlots):
    def pack(self, patches: Sequence[Patch], precision: Precision) -> PackedAdapter:
        raise ValueError("adapters don't run on a GPU")

    def place(self, slot: int, adapter: PackedAdapter | None) -> None:
        raise ValueError("adapters don't run on a GPU")
