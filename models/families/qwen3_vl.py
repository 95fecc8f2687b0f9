"""Qwen3-VL: a Qwen3 whose positions have three axes, and whose first layers each get more of a tower's rows."""

from collections.abc import Sequence

import msgspec

from greenroom.kernels.step import Chunk
from greenroom.models.cache import Cache
from greenroom.models.config import FULL, Count, Natural, convert_config
from greenroom.models.families.qwen3 import Qwen3Config, qwen3_decoder
from greenroom.models.family import Family, Model, Traits
from greenroom.models.layers.decoder import Decoder
from greenroom.models.layers.mrope import InterleavedRope
from greenroom.models.layers.perceiving import PerceivingDecoder
from greenroom.models.processors.qwen3_vl import Qwen3VlOuter
from greenroom.models.rope import Theta
from greenroom.models.towers.qwen3_vl import Qwen3VlTower
from greenroom.models.towers.tower import Encodings
from greenroom.models.weights import Weights


class _Axes(msgspec.Struct, frozen=True):
    mrope_section: tuple[Natural, Natural, Natural] = (24, 20, 20)


class Qwen3VlConfig(Qwen3Config, frozen=True, kw_only=True):
    outer: Qwen3VlOuter
    max_position_embeddings: Count = 128_000
    rope_theta: Theta = 500_000.0

    @property
    def sections(self) -> tuple[int, int, int]:
        options = (self.rope_parameters or {}) | self.rope_options(FULL)
        return convert_config(options, _Axes, "its RoPE parameters").mrope_section


class Qwen3Vl(PerceivingDecoder):
    def __init__(self, text: Decoder, tower: Qwen3VlTower, rope: InterleavedRope, taps: int) -> None:
        super().__init__(text, tower, Traits(senses=tower.senses), added_after=range(min(taps, len(text.blocks))))
        self._rope = rope

    def feed(self, chunks: Sequence[Chunk], encodings: Encodings) -> None:
        super().feed(chunks, encodings)
        self._rope.feed(chunks)


def build(config: Qwen3VlConfig, weights: Weights, cache: Cache) -> Model:
    vision = config.outer.vision_config
    if vision is None:
        return qwen3_decoder(config, weights, cache, config.rope())
    rope = InterleavedRope(config.rope(), config.sections)
    text = qwen3_decoder(config, weights, cache, rope)
    with weights.share.holding(weights.share.is_first):
        tower = Qwen3VlTower(vision, weights, "model.visual", outputs=config.hidden_size)
    return Qwen3Vl(text, tower, rope, len(vision.deepstack_visual_indexes))


QWEN3_VL = Family(("Qwen3VLForConditionalGeneration",), Qwen3VlConfig, build)
