"""GPTQ, as AutoGPTQ and GPTQModel write it: qweight is [input / n, output], with n inputs in each word."""

from typing import Any

import msgspec

from greenroom.kernels.operations.codes import Coding
from greenroom.models.quantized.format import WHOLE_ROW, Format, Recipe, check_bits, unsupported
from greenroom.models.quantized.matrices import INTEGERS, MIDDLES, StoredMatrix
from greenroom.models.quantized.site import Site, module_of
from greenroom.models.quantized.tables import Codes, Table, count_words, in_order
from greenroom.models.shards import DTYPES

PLAIN_BITS = 16


class Override(msgspec.Struct, frozen=True):
    bits: int | float | None = None
    group_size: int | None = None


class Grouped(Format, frozen=True, kw_only=True):
    """What GPTQ and AWQ share: scales of [group, output], and qzeros of [group, output / n]."""

    bits: int | float = 4
    group_size: int = 128
    dynamic: dict[str, Override | bool | None] | None = None  # By a pattern of modules.

    @property
    def overrides(self) -> list[Override]:
        return [x for x in (self.dynamic or {}).values() if isinstance(x, Override)]

    @property
    def widths(self) -> set[int | float]:
        return {self.bits, *(x.bits for x in self.overrides if x.bits and x.bits < PLAIN_BITS)}

    def codes_name(self, name: str) -> str:
        return f"{module_of(name)}.qweight"

    def scales(self, site: Site) -> tuple[Table, int]:
        name, sizes = f"{site.module}.scales", [self.group_size, *(x.group_size or WHOLE_ROW for x in self.overrides)]
        groups = next(iter(site.shape(name)), 1)
        return site.table(name, site.outputs, groups, *DTYPES, transposed=True), site.group(name, groups, sizes)

    def zeros(self, site: Site, groups: int, bits: int, lanes: tuple[int, ...], offset: int = 0) -> Codes | None:
        """Symmetric checkpoints store them too, and they are then dropped."""
        table = site.table(f"{site.module}.qzeros", count_words(site.outputs, bits), groups, "I32", transposed=True)
        zeros = Codes(table, bits, offset, lanes)
        return None if zeros.are_all(MIDDLES[INTEGERS[bits]]) else zeros


class Gptq(Grouped, frozen=True, kw_only=True):
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    rotation: str | None = None
    adapter: Any = None

    @property
    def packing(self) -> str:
        return "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format or "gptq").lower()

    def check(self) -> None:
        check_bits("GPTQ", self.widths)
        if self.packing not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ in the {self.packing} packing", "use a checkpoint in the gptq or gptq_v2 packing")
        if self.rotation:
            raise unsupported(f"GPTQ with a {self.rotation} rotation")
        if self.adapter:
            raise unsupported("GPTQ with an adapter that corrects its errors")

    def find(self, site: Site) -> StoredMatrix | None:
        name = self.codes_name(site.name)
        if name not in site.shards:
            return None
        words = next(iter(site.shape(name)), 0)
        bits = site.bits(name, words, map(int, self.widths))
        codes = Codes(site.table(name, site.outputs, words, "I32", transposed=True), bits)
        scales, group = self.scales(site)
        # The first version stores each zero point less one. GPTQModel subtracts by the word, so a 0 borrows.
        zeros = self.zeros(site, scales.shape[0], bits, in_order(bits), offset=int(self.packing == "gptq"))
        groups = site.groups_of_inputs(f"{site.module}.g_idx", group, required=self.desc_act and not self.dynamic)
        return StoredMatrix(INTEGERS[bits], site.inputs, group, codes, scales, zeros, groups)

    def recipe(self) -> Recipe:
        coding = Coding(INTEGERS[int(self.bits)], self.group_size, "float16", not self.sym, self.desc_act)
        return Recipe(coding, [f"re:{x.removeprefix('-:')}" for x in self.dynamic or () if x.startswith("-:")])
