"""Random weights in place of a checkpoint's, for `--load-format dummy`. Every load gets the same ones."""

import math
import mmap
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from hashlib import shake_128

import msgspec
import torch
from torch import Tensor

from greenroom.models.config import parse_config
from greenroom.models.shards import DTYPES

# Every tensor is a stretch of one cycle of noise, so it is made as fast as it could be copied. The length is a prime,
# so no two rows of a matrix start at the same place in it.
CYCLE = 1_048_573
_BYTE_DEVIATION = 73.9


class _Stated(msgspec.Struct):
    dtype: str | None = None
    torch_dtype: str | None = None


@dataclass(frozen=True)
class DummyTensor:
    name: str
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].itemsize

    def read(self, first_element: int, elements: int, buffer: mmap.mmap) -> Tensor:
        """A matrix keeps the size of what it multiplies, a bias is near 0, and any other vector is near 1."""
        values = torch.frombuffer(buffer, dtype=DTYPES[self.dtype], count=elements)
        noise, start = _noise(values.dtype), (zlib.crc32(self.name.encode()) + first_element) % CYCLE
        for stretch in values.split(CYCLE):  # type: ignore[no-untyped-call]
            stretch.copy_(noise[start : start + len(stretch)])
        if len(self.shape) > 1 and "bias" not in self.name:
            return values.mul_(1 / math.sqrt(self.shape[-1]))
        return values.mul_(0.1).add_(int("bias" not in self.name))

    def digest(self) -> bytes:
        """Its name, type and shape decide all of it."""
        return b"dummy"


class DummyShards:
    """Holds any tensor that is asked for, in the type that the config states."""

    largest_bytes = 1 << 32  # As of a usual shard. It bounds the memory that loading may use.

    def __init__(self, config_json: bytes) -> None:
        stated = parse_config(config_json, _Stated)
        names = {str(dtype): name for name, dtype in DTYPES.items()}
        self._dtype = names.get(f"torch.{stated.dtype or stated.torch_dtype}", "BF16")

    def __contains__(self, name: object) -> bool:
        return True

    def find(self, name: str, shape: tuple[int, ...], dtypes: Collection[str] = ()) -> DummyTensor:
        return DummyTensor(name, self._dtype, shape)


@cache
def noise_bytes() -> Tensor:
    """Two turns of the cycle. Unlike torch's generator, a hash is the same on every machine."""
    return torch.frombuffer(bytearray(shake_128().digest(CYCLE) * 2), dtype=torch.uint8)


@cache
def _noise(dtype: torch.dtype) -> Tensor:
    """With a deviation of 1."""
    return ((noise_bytes().view(torch.int8) + 0.5) / _BYTE_DEVIATION).to(dtype)
