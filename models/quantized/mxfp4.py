"""MXFP4, as gpt-oss has it: blocks of [expert, output, input / 32, 16 bytes], and a power of two for each."""

from greenroom.kernels.operations.codes import Coding
from greenroom.models.quantized.format import Format, Recipe
from greenroom.models.quantized.matrices import StoredMatrix
from greenroom.models.quantized.site import Site
from greenroom.models.quantized.tables import Codes

GROUP = 32


class Mxfp4(Format, frozen=True, kw_only=True):
    def codes_name(self, name: str) -> str:
        return f"{name}_blocks"

    def find(self, site: Site) -> StoredMatrix | None:
        name, groups = self.codes_name(site.name), -(-site.inputs // GROUP)
        if name not in site.shards:
            return None
        blocks = site.flattened(name, (site.outputs, groups, GROUP // 2), (site.outputs, groups * GROUP // 2), ["U8"])
        scales = site.table(f"{site.name}_scales", site.outputs, groups, "U8", "F8_E8M0", transposed=False)
        return StoredMatrix("e2m1", site.inputs, min(GROUP, site.inputs), Codes(blocks, 4), scales)

    def recipe(self) -> Recipe:
        return Recipe(Coding("e2m1", GROUP, "e8m0", False), [r"re:(?!.*\.experts\.)"])
