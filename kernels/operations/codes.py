"""Weights that a checkpoint holds as small codes with scales. Every such format is unpacked to this one form."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.checks import require

Element = Literal["uint4", "uint8", "e2m1", "e4m3"]
ScaleType = Literal["float32", "float16", "bfloat16", "e8m0", "e4m3"]

ELEMENT_BITS: dict[Element, int] = {"uint4": 4, "uint8": 8, "e2m1": 4, "e4m3": 8}
GROUP_UNIT = 16


class Coding(NamedTuple):
    element: Element
    group: int  # Neighbouring inputs that share a scale: a multiple of 16, or all the row's. The last may be short.
    scale: ScaleType  # The narrowest type that holds every scale exactly.
    zero_points: bool  # For integers only. Without them, the zero is 8 or 128.
    reordered: bool = False  # Whether the matrix has an order, and its column j multiplies input order[j].

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group)

    def check(self, inputs: int) -> None:
        fits = self.group >= inputs or self.group % GROUP_UNIT == 0
        require(self.group > 0 and fits, f"a group of {self.group} is neither a row nor a multiple of {GROUP_UNIT}")
        require(not self.zero_points or self.element.startswith("uint"), "only integers have zero points")

    def check_order(self, order: Tensor, inputs: int) -> None:
        require(self.reordered, "only a reordered matrix has an order")
        require(sorted(order.tolist()) == list(range(inputs)), "an order must name each input once")


class CodedRows(NamedTuple):
    """weight[r, j] = (value(codes[r, j]) - zeros[r, j // group]) * scales[r, j // group] * row_scales[r]"""

    codes: Tensor  # uint8 [rows, inputs], with one code in each byte.
    scales: Tensor  # float32 [rows, groups].
    zeros: Tensor | None = None  # [rows, groups], of any type. Old GPTQ files can hold a zero of 16 or 256.
    row_scales: Tensor | None = None  # float32 [rows]. A scale for a whole tensor differs between stacked ones.

    def check(self, coding: Coding, inputs: int) -> None:
        codes, scales, zeros, row_scales = self
        coding.check(inputs)
        groups = (len(codes), coding.groups(inputs))
        require(codes.dtype == torch.uint8 and codes.shape[1:] == (inputs,), "codes must be a byte for each input")
        require(scales.dtype == torch.float32 and scales.shape == groups, "scales must be a float32 for each group")
        require((zeros is not None) == coding.zero_points, "rows must have zero points just if their coding does")
        require(zeros is None or zeros.shape == groups, "each group needs a zero point")
        if row_scales is not None:
            require((row_scales.dtype, row_scales.shape) == (torch.float32, groups[:1]), "a row's scale is a float32")
