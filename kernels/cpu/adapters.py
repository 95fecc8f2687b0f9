"""The slots for adapters. A chunk carries its adapter to the kernels, so nothing is recorded for them."""

from collections.abc import Sequence

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations.adapters import AdapterSlots, PackedAdapter, Patch, in_order
from greenroom.messages.model import Precision


class Adapters(AdapterSlots):
    def __init__(self, limits: StepLimits) -> None:
        self._limits = limits
        self.by_slot: dict[int, _native.Adapter | None] = {}

    def pack(self, patches: Sequence[Patch], precision: Precision) -> PackedAdapter:
        require(precision != "float16", "adapters are held as bfloat16 or float32")
        return _native.Adapter(_native.Precision[precision.upper()], [_native_patch(x) for x in in_order(patches)])

    def place(self, slot: int, adapter: PackedAdapter | None) -> None:
        require(0 <= slot < self._limits.adapters, f"adapter slot {slot} is outside 0 to {self._limits.adapters - 1}")
        assert adapter is None or isinstance(adapter, _native.Adapter)
        self.by_slot[slot] = adapter


def _native_patch(patch: Patch) -> _native.Patch:
    matrix, down, up, scale, first_output = patch
    return _native.Patch(
        matrix.data.data_ptr(), first_output, len(up), len(down), matrix.inputs, scale, down.data_ptr(), up.data_ptr()
    )
