"""`--quantization int8` and `int4`: rounds plain weights to codes as they load, with no calibration data."""

import torch
from torch import Tensor

from greenroom.kernels.operations.codes import CodedRows, Coding

CODINGS = {"int8": Coding("uint8", 64, "bfloat16", True), "int4": Coding("uint4", 64, "bfloat16", True)}

# The shares of a group's range that are tried. With few codes, it pays to clip the extremes for finer steps.
_REACHES = {"uint8": (1.0,), "uint4": (1.0, 0.97, 0.94, 0.91, 0.88, 0.85)}


def quantized(rows: Tensor, coding: Coding) -> CodedRows:
    """Each group takes the scale, of those tried, that leaves it the least squared error."""
    count, inputs = rows.shape
    top = 15 if coding.element == "uint4" else 255
    groups = torch.nn.functional.pad(rows.float(), (0, -inputs % coding.group)).view(count, -1, 1, coding.group)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    reaches = groups.new_tensor(_REACHES[coding.element])[:, None]
    scales = ((high - low) * reaches / top).clamp(min=1e-30).bfloat16().float()  # [row, group, reach, 1]
    zeros = (top / 2 - (high + low) / 2 / scales).round().clamp(0, top)
    steps = groups / scales
    codes = (steps + zeros).round_().clamp_(0, top)
    errors = steps.add_(zeros).sub_(codes).mul_(scales).square_().sum(-1, keepdim=True)
    best = errors.argmin(2, keepdim=True)
    codes, scales, zeros = (part.take_along_dim(best, 2).view(count, -1) for part in (codes, scales, zeros))
    return CodedRows(codes[:, :inputs].to(torch.uint8), scales, zeros, None)
