"""What is left of keys, values and latents in a cache that holds codes. Ties round to even."""

from collections.abc import Callable

import torch
from torch import Tensor

from greenroom.kernels.operations.kv_codes import BLOCK_DIMS, rotation_dims
from greenroom.messages.model import KVCoding

_LARGEST_CODE = {"fp8": 448.0, "int8": 127.0, "nvfp4": 6 * 448.0}
_LEAST_PEAK = 2.0**-100  # So a vector of zeros has a scale to divide by.


def round_vectors(x: Tensor, coding: KVCoding | None, dims: int) -> Tensor:
    """Rounds each `dims` columns. A vector with a NaN or an infinity becomes all NaN."""
    if coding is None:
        return x
    vectors = torch.unflatten(x.float(), -1, (-1, dims))
    scales = vectors.abs().amax(-1, keepdim=True).clamp_min(_LEAST_PEAK) / _LARGEST_CODE[coding]
    roundings: dict[KVCoding, Callable[[Tensor], Tensor]] = {"fp8": _e4m3, "int8": torch.round, "nvfp4": _nvfp4}
    levels = roundings[coding](vectors / scales)
    return torch.where(scales.isfinite(), levels * scales, torch.nan).flatten(-2)


def round_keys(keys: Tensor, coding: KVCoding | None, head_dim: int) -> Tensor:
    """Keys are rounded after `rotate`. Kernels leave them so, and rotate each query instead, which scores the same."""
    if coding is None:
        return keys
    return rotate(round_vectors(rotate(keys, head_dim), coding, head_dim), head_dim) / rotation_dims(head_dim)


def rotate(x: Tensor, head_dim: int) -> Tensor:
    """The Hadamard transform of each `rotation_dims` columns. Done twice, it multiplies by their number."""
    rotated, distance = x.float(), 1
    while distance < rotation_dims(head_dim):
        low, high = rotated.reshape(-1, 2, distance).unbind(1)
        rotated, distance = torch.stack([low + high, low - high], 1), 2 * distance
    return rotated.view(x.shape)


def _e4m3(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()


def _e2m1(x: Tensor) -> Tensor:
    x = x.clamp(-6, 6)
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / step).round() * step


def _nvfp4(x: Tensor) -> Tensor:
    blocks = torch.unflatten(x, -1, (-1, BLOCK_DIMS))
    scales = _e4m3((blocks.abs().amax(-1, keepdim=True) / 6).clamp_min(2.0**-6))
    return (_e2m1(blocks / scales) * scales).flatten(-2)
