"""Random codes in place of a quantized checkpoint's, for `--load-format dummy`."""

import math
import mmap
import re
import zlib
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from greenroom.kernels.operations.codes import CodedRows, Coding
from greenroom.models.dummy import CYCLE, noise_bytes
from greenroom.models.errors import ModelError
from greenroom.models.quantized.format import Recipe
from greenroom.models.quantized.matrices import MIDDLES, Unpack
from greenroom.models.quantized.site import check_group, module_of
from greenroom.models.shards import StoredTensor

_TABLES = ("lm_head", "embed*", "*embeddings", "wte", "wpe")
# Which bits of a random byte make a code, and the deviation of its value. e4m3's leave out the largest, and NaN.
_MASKS_AND_DEVIATIONS = {"uint4": (0x0F, 4.6), "uint8": (0xFF, 73.9), "e2m1": (0x0F, 2.9), "e4m3": (0xBF, 0.6)}


@dataclass(frozen=True)
class DummyMatrix:
    name: str
    inputs: int
    coding: Coding
    codes_bytes: int = 1

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return {}

    def read_order(self) -> Tensor | None:
        """The same for all matrices of a width, as projections of one input have one order."""
        return self._noise(torch.tensor([0]))[0].argsort(stable=True) if self.coding.reordered else None

    def read(self, buffer: mmap.mmap | None = None, wanted: Tensor | None = None) -> Unpack:
        """The scale is a power of two, which every type holds, and roughly keeps the size of what it multiplies."""
        element, groups = self.coding.element, -(-self.inputs // self.coding.group)
        mask, deviation = _MASKS_AND_DEVIATIONS[element]
        scale = 2.0 ** -round(math.log2(deviation * math.sqrt(self.inputs)))
        has_factor = self.coding.scale == "e4m3"

        def unpack(outputs: Tensor) -> CodedRows:
            codes = self._noise(zlib.crc32(self.name.encode()) + outputs * self.inputs).bitwise_and_(mask)
            scales = torch.full((len(outputs), groups), 1.0 if has_factor else scale)
            zeros = MIDDLES[element] - (codes[:, :groups] & 1).float() if self.coding.zero_points else None
            return CodedRows(codes, scales, zeros, torch.full((len(outputs),), scale) if has_factor else None)

        return unpack

    def _noise(self, starts: Tensor) -> Tensor:
        return noise_bytes().unfold(0, self.inputs, 1).index_select(0, starts % CYCLE)


def find_dummy(recipe: Recipe, name: str, expert: int, inputs: int) -> DummyMatrix | None:
    """Embeddings and the head stay plain, as they do in nearly all checkpoints."""
    if recipe.coding is None or any(_matches(x, module_of(name)) for x in (*_TABLES, *(recipe.skipped or ()))):
        return None
    group = check_group(recipe.coding.group if 0 < recipe.coding.group < inputs else inputs, inputs)
    reordered = recipe.coding.reordered and group < inputs
    return DummyMatrix(f"{name} {expert}", inputs, recipe.coding._replace(group=group, reordered=reordered))


def _matches(pattern: str, module: str) -> bool:
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{module}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), module) is not None
    except re.error as error:
        raise ModelError(f"config.json's quantization_config has the bad pattern {pattern}: {error}") from None
