"""AutoRound's own exports, which are GPTQ's or AWQ's tensors under another config."""

import msgspec

from greenroom.models.quantized.awq import Awq
from greenroom.models.quantized.format import Format, Recipe, check_bits, unsupported
from greenroom.models.quantized.gptq import PLAIN_BITS, Gptq, Override
from greenroom.models.quantized.matrices import StoredMatrix
from greenroom.models.quantized.site import Site


class LayerOptions(Override, frozen=True):
    data_type: str = "int"


class AutoRound(Format, frozen=True, kw_only=True):
    bits: int | float = 4
    group_size: int = 128
    sym: bool = True
    data_type: str = "int"
    packing_format: str | None = None
    backend: str | None = None  # What older versions called the packing.
    extra_config: dict[str, LayerOptions] | None = None
    rotation_config: object = None
    spinquant_config: object = None

    @property
    def packing(self) -> str:
        return self.packing_format or self.backend or "auto_round:auto_gptq"

    @property
    def packed(self) -> Awq | Gptq:
        """Only the packing that is named for AutoGPTQ stores zero points as its first version does."""
        version = "gptq" if "gptq" in self.packing and "gptqmodel" not in self.packing else "gptq_v2"
        packed = Awq(zero_point=not self.sym) if "awq" in self.packing else Gptq(sym=self.sym, format=version)
        return msgspec.structs.replace(packed, bits=self.bits, group_size=self.group_size, dynamic=self.extra_config)

    def check(self) -> None:
        layers = (x for x in (self.extra_config or {}).values() if (x.bits or self.bits) < PLAIN_BITS)
        for kind in {self.data_type, *(x.data_type for x in layers)} - {"int", "int_sym", "int_asym"}:
            raise unsupported(f"AutoRound's data type {kind}", "export it in the llm_compressor format")
        if any(x in self.packing for x in ("llm_compressor", "mlx", "gguf", "itrex", "fp8")):
            raise unsupported(f"AutoRound in the {self.packing} packing")
        if self.rotation_config or self.spinquant_config:
            raise unsupported("AutoRound with a rotation")
        check_bits("AutoRound", self.packed.widths)
        self.packed.check()

    def codes_name(self, name: str) -> str:
        return self.packed.codes_name(name)

    def find(self, site: Site) -> StoredMatrix | None:
        return self.packed.find(site)

    def recipe(self) -> Recipe:
        skipped = [name for name, x in (self.extra_config or {}).items() if (x.bits or self.bits) >= PLAIN_BITS]
        return Recipe(self.packed.recipe().coding, skipped)
