"""The frequencies of rotary position embedding, for each kind of scaling."""

from collections.abc import Callable

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from greenroom.models.config import Config, Count, Positive
from greenroom.models.errors import ModelError

Frequencies = NDArray[np.float32]


class RopeParameters(msgspec.Struct, frozen=True):
    rope_type: str | None = None
    type: str | None = None  # The older spelling of `rope_type`.
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None

    def required(self, name: str) -> float:
        value: float | None = getattr(self, name)
        if value is None:
            raise ModelError(f"config.json's RoPE scaling lacks {name}")
        return value


class RopeConfig(Config, frozen=True, kw_only=True):
    """Older configs spread over the last three fields what newer ones keep in the first."""

    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: float | None = None


def _linear(frequencies: Frequencies, rope: RopeParameters) -> Frequencies:
    return frequencies / np.float32(rope.required("factor"))


def _llama3(frequencies: Frequencies, rope: RopeParameters) -> Frequencies:
    """Slows the dimensions that turned rarely within the original context, keeps the fast ones, and blends between."""
    low, high = rope.required("low_freq_factor"), rope.required("high_freq_factor")
    turns = rope.required("original_max_position_embeddings") * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return ((1 - kept) * _linear(frequencies, rope) + kept * frequencies).astype(np.float32)


SCALINGS: dict[str, Callable[[Frequencies, RopeParameters], Frequencies]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": _linear,
    "llama3": _llama3,
}


def rope_frequencies(config: RopeConfig, head_dim: int) -> Tensor:
    rope = config.rope_scaling or config.rope_parameters or RopeParameters()
    kind = rope.rope_type or rope.type or "default"
    if kind not in SCALINGS:
        raise ModelError(f"RoPE type {kind!r} is not supported; the supported types are {', '.join(SCALINGS)}")
    if (rope.partial_rotary_factor or config.partial_rotary_factor or 1) != 1:
        raise ModelError("partial_rotary_factor is not supported")
    if head_dim <= 0 or head_dim % 2:
        raise ModelError(f"RoPE needs an even head_dim, not {head_dim}")
    # Each value is rounded to float32 where transformers rounds it. The power itself is taken in double precision,
    # because a float32 one differs between instruction sets.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    powers = np.array([(rope.rope_theta or config.rope_theta) ** float(x) for x in exponents], dtype=np.float32)
    return torch.from_numpy(SCALINGS[kind](np.float32(1) / powers, rope))
