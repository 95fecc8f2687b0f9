"""Gemma 3: five layers in six have a window and a RoPE of their own, and an image's tokens all see each other."""

from typing import Any

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.cache import Cache
from greenroom.models.config import SLIDING, Count, Positive
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.decoder import Decoder
from greenroom.models.layers.gemma import GemmaConfig, SandwichBlock, gemma_decoder, gemma_norm, sandwich
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.perceiving import PerceivingDecoder
from greenroom.models.parts import Part, transposed
from greenroom.models.processors.gemma3 import Gemma3Outer
from greenroom.models.processors.tiles import SiglipConfig
from greenroom.models.rope import Theta
from greenroom.models.towers.siglip import Connector, SiglipTower
from greenroom.models.weights import Matrix, Weights


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    refused = ("use_bidirectional_attention", "attn_logit_softcapping")

    vocab_size: Count = 262_208
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    rope_parameters: dict[str, dict[str, Any] | None] | None = None
    rope_theta: Theta = 1_000_000.0
    rope_local_base_freq: Theta = 10_000.0

    @property
    def period(self) -> int:
        return self.sliding_window_pattern

    def rope_options(self, layer_type: str) -> dict[str, Any]:
        """In older configs, rope_theta and rope_scaling are for the full layers alone."""
        options = (self.rope_parameters or {}).get(layer_type) or {}
        if layer_type == SLIDING:
            return {"rope_theta": self.rope_local_base_freq} | options
        return options | (self.rope_scaling or {})


class Gemma3VisionConfig(Gemma3Config, frozen=True, kw_only=True):
    outer: Gemma3Outer = Gemma3Outer()


def build(config: Gemma3Config, weights: Weights, cache: Cache) -> Decoder:
    def block(layer: int, name: str) -> SandwichBlock:
        attention = Attention(
            projections(config, weights, f"{name}.self_attn", bias=config.attention_bias),
            keys_and_values(config, cache, layer),
            config.rope(config.layer_type(layer)),
            scale=config.query_pre_attn_scalar**-0.5,
            query_norm=gemma_norm(config, weights, f"{name}.self_attn.q_norm", config.head_size),
            key_norm=gemma_norm(config, weights, f"{name}.self_attn.k_norm", config.head_size),
        )
        return sandwich(config, weights, name, attention)

    return gemma_decoder(config, weights, block)


def build_with_vision(config: Gemma3VisionConfig, weights: Weights, cache: Cache) -> Model:
    text, outer = build(config, weights, cache), config.outer
    if outer.vision_config is None:
        return text
    with weights.share.holding(weights.share.is_first):
        connector = _connector(outer.vision_config, weights, config.hidden_size)
        tower = SiglipTower(weights, "model.vision_tower.vision_model", outer.tiling, connector)
    return PerceivingDecoder(text, tower, tower.traits)


def _connector(vision: SiglipConfig, weights: Weights, outputs: int) -> Connector:
    name, inputs = "model.multi_modal_projector", vision.hidden_size
    norm = RmsNorm(weights, f"{name}.mm_soft_emb_norm", inputs, vision.layer_norm_eps, zero_centered=True)
    stored = Part(f"{name}.mm_input_projection_weight", (inputs, outputs), view=transposed)
    projection = Matrix(weights, [stored], inputs, least_bits=16)

    def project(ops: Operations, x: Tensor) -> Tensor:
        return ops.matmul(norm(ops, x), projection.packed)

    return Connector(_average, inputs, project, outputs)


def _average(squares: Tensor) -> Tensor:
    """A patch at a time, since the order of torch's own sum depends on the machine."""
    first, *rest = squares.float().unbind(1)
    return sum(rest, first) / squares.shape[1]


GEMMA3 = Family(("Gemma3ForCausalLM",), Gemma3Config, build)
GEMMA3_VISION = Family(("Gemma3ForConditionalGeneration",), Gemma3VisionConfig, build_with_vision)
