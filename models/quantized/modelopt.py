"""FP8 and NVFP4, as NVIDIA's Model Optimizer exports them."""

import msgspec

from greenroom.kernels.operations.codes import Coding
from greenroom.models.config import Count
from greenroom.models.quantized.format import WHOLE_ROW, Format, Recipe, unsupported
from greenroom.models.quantized.fp8 import find_fp8
from greenroom.models.quantized.matrices import StoredMatrix
from greenroom.models.quantized.site import Site, module_of
from greenroom.models.quantized.tables import Codes

NVFP4_GROUP = 16
BLOCK = 128
_NVFP4, _FP8 = Coding("e2m1", NVFP4_GROUP, "e4m3", False), Coding("e4m3", WHOLE_ROW, "float32", False)
ALGORITHMS = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": _FP8._replace(group=BLOCK),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


class Layer(msgspec.Struct, frozen=True):
    quant_algo: str
    group_size: Count | None = None


class ModelOpt(Format, frozen=True, kw_only=True):
    quant_algo: str | None = None  # None if only the KV cache was calibrated.
    group_size: Count | None = None
    quantized_layers: dict[str, Layer] | None = None  # With MIXED_PRECISION.
    ignore: tuple[str, ...] | None = None
    exclude_modules: tuple[str, ...] | None = None

    @property
    def algorithms(self) -> list[str]:
        named = [self.quant_algo, *(x.quant_algo for x in (self.quantized_layers or {}).values())]
        return [x.upper() for x in dict.fromkeys(named) if x and x != "MIXED_PRECISION"]

    def check(self) -> None:
        for algorithm in self.algorithms:
            if algorithm not in ALGORITHMS:
                raise unsupported(f"ModelOpt's {algorithm}", f"the supported ones are {', '.join(ALGORITHMS)}")

    def find(self, site: Site) -> StoredMatrix | None:
        if f"{site.module}.pre_quant_scale" in site.shards:
            raise unsupported(f"ModelOpt's scaled inputs ({site.module}.pre_quant_scale)")
        scales = f"{site.name}_weight_scale" if site.name == module_of(site.name) else f"{site.name}_scale"
        if site.dtype(site.name) != "U8":
            return find_fp8(site, scales, [BLOCK], [BLOCK])
        codes = Codes(site.table(site.name, site.outputs, -(-site.inputs // 2), "U8"), 4)
        table, group = site.scales(scales, [self.group_size or NVFP4_GROUP])
        return StoredMatrix("e2m1", site.inputs, group, codes, table, factor=site.overall_scale(f"{scales}_2"))

    def recipe(self) -> Recipe:
        return Recipe(next((ALGORITHMS[x] for x in self.algorithms), None), self.ignore or self.exclude_modules)
