"""The frequencies of rotary position embedding, for each kind of scaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.config import FULL, AttentionConfig, Count, convert_config
from greenroom.models.errors import ModelError

Frequencies = NDArray[np.float32]
Proportion = Annotated[float, msgspec.Meta(gt=0, le=1)]
Theta = Annotated[float, msgspec.Meta(gt=1, lt=1e38)]
Factor = Annotated[float, msgspec.Meta(gt=1e-6, lt=1e9)]
Weighting = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]  # 0 means the default.


@dataclass(frozen=True)
class Rope:
    """Layers with equal ones share their angles."""

    frequencies: tuple[tuple[float, ...], ...]  # For each regime.
    scale: float = 1.0

    def __call__(self, ops: Operations) -> Tensor:
        return ops.rope_angles(torch.tensor(self.frequencies, dtype=torch.float32), self.scale)


class RopeParameters(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    rope_type: str = "default"
    rope_theta: Theta
    original_max_position_embeddings: Count
    partial_rotary_factor: Proportion = 1.0
    factor: Factor | None = None
    attention_factor: Factor | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    beta_fast: Weighting = 0.0
    beta_slow: Weighting = 0.0
    mscale: Weighting = 0.0
    mscale_all_dim: Weighting = 0.0
    truncate: bool = True
    short_factor: tuple[Factor, ...] = ()
    long_factor: tuple[Factor, ...] = ()

    def required(self, name: str) -> float:
        value: float | None = getattr(self, name)
        if value is None:
            raise ModelError(f"config.json's RoPE scaling lacks {name}")
        return value


# Multimodal RoPE gives text the same position on each of its axes. `finetuned` is a note in early YaRN checkpoints.
_NO_EFFECT_ON_TEXT = {"mrope_section", "mrope_interleaved", "finetuned"}


class RopeConfig(AttentionConfig, frozen=True, kw_only=True):
    """Older configs spread over the other fields what newer ones keep in the first."""

    may_rotate_in_part: ClassVar[bool] = False

    rope_parameters: dict[str, Any] | None = None  # One set, or a set for each type of layer.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Theta = 10_000.0
    partial_rotary_factor: Proportion | None = None
    original_max_position_embeddings: Count | None = None

    def rope_options(self, layer_type: str) -> dict[str, Any]:
        options = self.rope_parameters or {}
        if self.rope_scaling:  # Users add one to newer configs too, and mean the rest to stay.
            kept = {name: options[name] for name in ("rope_theta", "partial_rotary_factor") if name in options}
            options = kept | self.rope_scaling
        return options[layer_type] if isinstance(options.get(layer_type), dict) else options

    def scaling(self, layer_type: str = FULL) -> RopeParameters:
        """The parameters, from any spelling, with the defaults filled in."""
        options = {name: x for name, x in self.rope_options(layer_type).items() if name not in _NO_EFFECT_ON_TEXT}
        defaults = {
            "rope_type": options.pop("type", None) or "default",
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        given = {name: x for name, x in options.items() if x is not None}
        rope = convert_config(defaults | given, RopeParameters, "its RoPE parameters")
        original_tokens = self.original_max_position_embeddings or rope.original_max_position_embeddings
        implied = self.max_position_embeddings / original_tokens if rope.rope_type in ("yarn", "longrope") else None
        return replace(rope, original_max_position_embeddings=original_tokens, factor=rope.factor or implied)

    def rope(self, layer_type: str = FULL, *, head_dim: int | None = None) -> Rope:
        rope, head_dim = self.scaling(layer_type), head_dim or self.head_size
        if rope.rope_type not in SCALINGS:
            supported = ", ".join(SCALINGS)
            raise ModelError(f"RoPE type {rope.rope_type!r} is not supported; the supported types are {supported}")
        if rope.rope_type == "default" and (rope.factor not in (None, 1) or rope.long_factor):
            raise ModelError("config.json's RoPE scaling has factors, but no rope_type that uses them")
        if rope.rope_type != "proportional":
            if rope.partial_rotary_factor != 1 and not self.may_rotate_in_part:
                raise ModelError("partial_rotary_factor is not supported for this architecture")
            head_dim = int(head_dim * rope.partial_rotary_factor)
        if head_dim <= 0 or head_dim % 2:
            raise ModelError(f"RoPE needs an even head_dim, times any partial_rotary_factor, and not {head_dim}")
        return SCALINGS[rope.rope_type](_frequencies(rope.rope_theta, head_dim), rope)

    @property
    def context_tokens(self) -> int:
        """Qwen's users add YaRN to a config and leave max_position_embeddings as it was."""
        rope = self.scaling()
        stretch = rope.required("factor") if rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, min(int(rope.original_max_position_embeddings * stretch), 2**31 - 1))

    @property
    def short_rope_tokens(self) -> int | None:
        rope = self.scaling()
        return rope.original_max_position_embeddings if rope.rope_type == "longrope" else None


def yarn_magnitude(factor: float, weighting: float = 1.0) -> float:
    """How much YaRN lengthens queries and keys, to keep attention as sharp over a longer context."""
    return 1 + 0.1 * weighting * math.log(max(factor, 1))


def plain_rope(theta: float, head_dim: int) -> Rope:
    return _rope(_frequencies(theta, head_dim))


def _frequencies(theta: float, head_dim: int) -> Frequencies:
    # Each value is rounded to float32 where transformers rounds it. The power itself is taken in double precision,
    # because a float32 one differs between instruction sets.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return np.float32(1) / np.array([theta ** float(x) for x in exponents], dtype=np.float32)


def _rope(*regimes: NDArray[Any], scale: float = 1.0) -> Rope:
    return Rope(tuple(tuple(frequencies.astype(np.float32).tolist()) for frequencies in regimes), scale)


def _blend(frequencies: Frequencies, rope: RopeParameters, kept: NDArray[Any]) -> Frequencies:
    blended: Frequencies = (1 - kept) * (frequencies / np.float32(rope.required("factor"))) + kept * frequencies
    return blended


def _unscaled(frequencies: Frequencies, _: RopeParameters) -> Rope:
    return _rope(frequencies)


def _linear(frequencies: Frequencies, rope: RopeParameters) -> Rope:
    return _rope(frequencies / np.float32(rope.required("factor")))


def _proportional(frequencies: Frequencies, rope: RopeParameters) -> Rope:
    """The slowest dimensions don't turn at all."""
    turning = np.arange(len(frequencies)) < int(rope.partial_rotary_factor * len(frequencies))
    return _rope(frequencies * turning / np.float32(rope.factor or 1))


def _llama3(frequencies: Frequencies, rope: RopeParameters) -> Rope:
    """Slows the dimensions that turned rarely within the original context, keeps the fast ones, and blends between."""
    low, high = rope.required("low_freq_factor"), rope.required("high_freq_factor")
    turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
    return _rope(_blend(frequencies, rope, np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low))


def _yarn(frequencies: Frequencies, rope: RopeParameters) -> Rope:
    """As llama3, but the blend is linear in the dimension's index."""
    pairs, factor = len(frequencies), rope.required("factor")

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)

    first, last = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    scale = yarn_magnitude(factor)
    if rope.mscale and rope.mscale_all_dim:
        scale = yarn_magnitude(factor, rope.mscale) / yarn_magnitude(factor, rope.mscale_all_dim)
    return _rope(_blend(frequencies, rope, 1 - slowed), scale=rope.attention_factor or scale)


def _longrope(frequencies: Frequencies, rope: RopeParameters) -> Rope:
    """One set of divisors for requests that fit the original context, and another for longer ones."""
    if not len(rope.short_factor) == len(rope.long_factor) == len(frequencies):
        raise ModelError(f"config.json's short_factor and long_factor must each hold {len(frequencies)} numbers")
    regimes = (frequencies / np.array(x, dtype=np.float32) for x in (rope.short_factor, rope.long_factor))
    growth = math.log(max(rope.required("factor"), 1), max(rope.original_max_position_embeddings, 2))
    return _rope(*regimes, scale=rope.attention_factor or math.sqrt(1 + growth))


SCALINGS: dict[str, Callable[[Frequencies, RopeParameters], Rope]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # It scales only past max_position_embeddings, and longer requests are refused.
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
