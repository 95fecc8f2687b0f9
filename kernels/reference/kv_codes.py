"""What is left of keys, values and latents in a cache that holds codes. Ties round to even."""

import torch
from torch import Tensor

from greenroom.kernels.operations.kv_codes import BLOCK_DIMS
from greenroom.messages.model import KVCoding

_LARGEST_CODE = {"fp8": 448.0, "int8": 127.0, "nvfp4": 6 * 448.0}
_LEAST_PEAK = 2.0**-100  # So a vector of zeros has a scale to divide by.


def round_vectors(x: Tensor, coding: KVCoding | None, dims: int) -> Tensor:
    """Rounds each `dims` columns. A vector with a NaN or an infinity becomes all NaN."""
    if coding is None:
        return x
    vectors = x.float().unflatten(-1, (-1, dims))
    scales = vectors.abs().amax(-1, keepdim=True).clamp_min(_LEAST_PEAK) / _LARGEST_CODE[coding]
    levels = {"fp8": _e4m3, "int8": torch.round, "nvfp4": _nvfp4}[coding](vectors / scales)
    return torch.where(scales.isfinite(), levels * scales, torch.nan).flatten(-2)


def _e4m3(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()


def _e2m1(x: Tensor) -> Tensor:
    x = x.clamp(-6, 6)
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / step).round() * step


def _nvfp4(x: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, BLOCK_DIMS))
    scales = _e4m3((blocks.abs().amax(-1, keepdim=True) / 6).clamp_min(2.0**-6))
    return (_e2m1(blocks / scales) * scales).flatten(-2)
