"""FP8 weights beside their scales, as DeepSeek, AutoFP8, FBGEMM and transformers write them."""

from collections.abc import Iterable

from greenroom.kernels.operations.codes import Coding
from greenroom.models.config import Count
from greenroom.models.quantized.format import WHOLE_ROW, Format, Recipe, unsupported
from greenroom.models.quantized.matrices import StoredMatrix
from greenroom.models.quantized.site import Site
from greenroom.models.quantized.tables import Codes
from greenroom.models.shards import DTYPES


class Fp8(Format, frozen=True, kw_only=True):
    fmt: str = "e4m3"
    weight_block_size: tuple[Count, Count] | None = None
    weight_scale_semantics: str | None = None  # GPTQModel's, whose scales divide.
    modules_to_not_convert: tuple[str, ...] | None = None
    ignored_layers: tuple[str, ...] | None = None

    def check(self) -> None:
        if self.fmt != "e4m3":
            raise unsupported(f"FP8 in the {self.fmt} format", "FP8 must be e4m3")
        if self.weight_scale_semantics:
            raise unsupported(f"FP8 whose weight_scale_semantics is {self.weight_scale_semantics}")

    def find(self, site: Site) -> StoredMatrix | None:
        """Despite its name, a weight_scale_inv multiplies, as a weight_scale does."""
        blocks = [self.weight_block_size] if self.weight_block_size else []
        has_inv = f"{site.name}_scale_inv" in site.shards or (blocks and f"{site.name}_scale" not in site.shards)
        scales = f"{site.name}_scale_inv" if has_inv else f"{site.name}_scale"
        return find_fp8(site, scales, [columns for _, columns in blocks], [rows for rows, _ in blocks])

    def recipe(self) -> Recipe:
        group = self.weight_block_size[1] if self.weight_block_size else WHOLE_ROW
        return Recipe(Coding("e4m3", group, "float32", False), self.modules_to_not_convert or self.ignored_layers)


def find_fp8(site: Site, scales: str, sizes: Iterable[int], block_rows: Iterable[int]) -> StoredMatrix | None:
    if site.dtype(site.name) in (None, *DTYPES):
        if site.name in site.shards and scales in site.shards:
            raise unsupported(f"scales for weights that were never rounded ({scales})", "save it compressed")
        return None
    codes = Codes(site.table(site.name, site.outputs, site.inputs, "F8_E4M3"), 8)
    table, group = site.scales(scales, sizes, block_rows)
    return StoredMatrix("e4m3", site.inputs, group, codes, table)
