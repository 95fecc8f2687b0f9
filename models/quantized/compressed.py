"""compressed-tensors, which llm-compressor writes: integers and floats, packed or a byte each."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from greenroom.kernels.operations.codes import Coding
from greenroom.models.config import Count
from greenroom.models.quantized.format import WHOLE_ROW, Format, Recipe, check_bits, unsupported
from greenroom.models.quantized.fp8 import find_fp8
from greenroom.models.quantized.matrices import INTEGERS, MIDDLES, StoredMatrix
from greenroom.models.quantized.site import Site
from greenroom.models.quantized.tables import Codes, count_words, in_order

PACKINGS = (
    "dense",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


class Scheme(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None

    @property
    def group(self) -> int:
        return self.block_structure[1] if self.block_structure else self.group_size or WHOLE_ROW

    @property
    def reordered(self) -> bool:
        """The other kinds of act-order leave the groups where they were."""
        return self.actorder in (True, "group", "dynamic")


class Group(msgspec.Struct, frozen=True):
    weights: Scheme | None = None
    format: str | None = None


class Sparsity(msgspec.Struct, frozen=True):
    format: str = "dense"  # Then the zeros are stored like any other weight.


class CompressedTensors(Format, frozen=True, kw_only=True):
    format: str | None = None
    config_groups: dict[str, Group] | None = None
    ignore: tuple[str, ...] | None = None
    sparsity_config: Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    @property
    def schemes(self) -> list[Scheme]:
        return [group.weights for group in (self.config_groups or {}).values() if group.weights]

    def check(self) -> None:
        if self.sparsity_config and self.sparsity_config.format != "dense":
            raise unsupported(f"compressed-tensors' {self.sparsity_config.format} sparsity")
        if self.transform_config:
            raise unsupported("compressed-tensors' transforms, such as SpinQuant's and QuIP's rotations")
        for packing in self.format, *(group.format for group in (self.config_groups or {}).values()):
            if packing and packing not in PACKINGS:
                raise unsupported(f"compressed-tensors' {packing} format")
        check_bits("compressed-tensors", (x.num_bits for x in self.schemes if x.type == "int"))
        for x in self.schemes:
            if x.type != "int" and (x.type != "float" or x.num_bits not in (4, 8) or not x.symmetric):
                raise unsupported(f"{'' if x.symmetric else 'asymmetric '}{x.num_bits}-bit weights of type {x.type}")

    def codes_name(self, name: str) -> str:
        return f"{name}_packed"

    def find(self, site: Site) -> StoredMatrix | None:
        packed, name = self.codes_name(site.name), f"{site.name}_scale"
        sizes = [x.group for x in self.schemes]
        block_rows = [x.block_structure[0] for x in self.schemes if x.block_structure]
        if packed not in site.shards and site.dtype(site.name) != "I8":
            return find_fp8(site, name, sizes, block_rows)
        scales, group = site.scales(name, sizes, block_rows)
        if site.dtype(packed) == "U8":
            codes = Codes(site.table(packed, site.outputs, -(-site.inputs // 2), "U8"), 4)
            is_nvfp4 = scales.tensor.dtype == "F8_E4M3" or f"{site.name}_global_scale" in site.shards
            divisor = site.overall_scale(f"{site.name}_global_scale") if is_nvfp4 else None
            return StoredMatrix("e2m1", site.inputs, group, codes, scales, divisor=divisor)
        if packed in site.shards:
            words = next(reversed(site.shape(packed)), 0)
            bits = site.bits(packed, words, (x.num_bits for x in self.schemes if x.type == "int"))
            codes = Codes(site.table(packed, site.outputs, words, "I32"), bits)
        else:
            codes = Codes(site.table(site.name, site.outputs, site.inputs, "I8"), 8, MIDDLES["uint8"])
        groups = site.groups_of_inputs(f"{site.name}_g_idx", group, required=all(x.reordered for x in self.schemes))
        matrix = StoredMatrix(INTEGERS[codes.bits], site.inputs, group, codes, scales, groups_of_inputs=groups)
        return replace(matrix, zeros=self._zeros(site, matrix))

    def _zeros(self, site: Site, matrix: StoredMatrix) -> Codes | None:
        """Signed bytes that are shaped as the scales are, or unsigned numbers packed along the outputs."""
        name, bits, scales = f"{site.name}_zero_point", matrix.codes.bits, matrix.scales
        symmetric = {x.symmetric for x in self.schemes if x.type == "int"}
        if False not in symmetric or (True in symmetric and name not in site.shards):
            return None
        if site.dtype(name) == "I32":
            table = site.table(name, count_words(site.outputs, bits), -(-site.inputs // matrix.group), "I32")
            return Codes(table, bits, lanes=in_order(bits))
        table = replace(scales, name=name, tensor=site.shards.find(name, scales.tensor.shape, ["I8"]))
        return Codes(table, 8, MIDDLES[matrix.element])

    def recipe(self) -> Recipe:
        if not self.schemes:
            return Recipe(None)
        x = self.schemes[0]
        if x.type == "int":
            coding = Coding(INTEGERS[x.num_bits], x.group, "bfloat16", not x.symmetric, x.reordered)
        elif x.num_bits == 4:
            coding = Coding("e2m1", x.group, "e4m3" if x.strategy == "tensor_group" else "e8m0", False)
        else:
            coding = Coding("e4m3", x.group, "bfloat16", False)
        return Recipe(coding, self.ignore)
