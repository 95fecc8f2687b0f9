"""AWQ's GEMM packing, as AutoAWQ writes it: qweight is [input, output / 8], with 8 outputs in each word."""

from greenroom.kernels.operations.codes import Coding
from greenroom.models.quantized.format import Recipe, unsupported
from greenroom.models.quantized.gptq import Grouped
from greenroom.models.quantized.matrices import StoredMatrix
from greenroom.models.quantized.site import Site
from greenroom.models.quantized.tables import Codes, count_words

BITS = 4
LANES = (0, 4, 1, 5, 2, 6, 3, 7)  # The even outputs are in the low half of a word.


class Awq(Grouped, frozen=True, kw_only=True):
    version: str | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    backend: str | None = None
    zero_point: bool = True
    modules_to_not_convert: tuple[str, ...] | None = None

    def check(self) -> None:
        for bits in self.widths - {BITS}:
            raise unsupported(f"{bits}-bit AWQ", "AWQ must have 4 bits")
        for packing in self.version, self.checkpoint_format, self.format:
            if packing and packing.lower() != "gemm":
                raise unsupported(f"AWQ in the {packing} packing", "use a checkpoint in the GEMM packing")
        if self.backend == "llm-awq":
            raise unsupported("AWQ in the llm-awq packing", "use a checkpoint in the GEMM packing")

    def find(self, site: Site) -> StoredMatrix | None:
        name = self.codes_name(site.name)
        if name not in site.shards:
            return None
        for activation in "act", "gelu_impl":
            if (scaled := f"{site.module.rpartition('.')[0]}.{activation}.scales") in site.shards:
                raise unsupported(f"AWQ's scaled activations ({scaled})")
        table = site.table(name, count_words(site.outputs, BITS), site.inputs, "I32", transposed=True)
        scales, group = self.scales(site)
        zeros = self.zeros(site, scales.shape[0], BITS, LANES)
        return StoredMatrix("uint4", site.inputs, group, Codes(table, BITS, lanes=LANES), scales, zeros)

    def recipe(self) -> Recipe:
        return Recipe(Coding("uint4", self.group_size, "float16", self.zero_point), self.modules_to_not_convert)
