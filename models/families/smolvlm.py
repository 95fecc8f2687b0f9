"""SmolVLM and Idefics3: a Llama, and a SigLIP tower whose neighbouring patches are projected side by side."""

from greenroom.models.cache import Cache
from greenroom.models.errors import ModelError
from greenroom.models.families.llama import LlamaConfig, llama_decoder
from greenroom.models.family import Family, Model
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.perceiving import PerceivingDecoder
from greenroom.models.processors.smolvlm import SmolVlmOuter
from greenroom.models.towers.siglip import Connector, SiglipTower
from greenroom.models.weights import Weights


class SmolVlmConfig(LlamaConfig, frozen=True, kw_only=True):
    outer: SmolVlmOuter
    model_type: str = "llama"


def build(config: SmolVlmConfig, weights: Weights, cache: Cache) -> Model:
    if config.model_type != "llama":
        raise ModelError(f"the text model of SmolVLM must be a llama, not a {config.model_type}")
    text, outer = llama_decoder(config, weights, cache, "model.text_model"), config.outer
    if outer.vision_config is None:
        return text
    if outer.vision_config.side_patches % outer.scale_factor:
        raise ModelError(f"a tile's {outer.tiling.patches} patches can't be merged in squares of {outer.scale_factor}")
    width, inputs = config.hidden_size, outer.vision_config.hidden_size * outer.scale_factor**2
    with weights.share.holding(weights.share.is_first):
        projection = Linear(weights, {"model.connector.modality_projection.proj": width}, inputs, least_bits=8)
        connector = Connector(lambda squares: squares.flatten(1), inputs, projection, width)
        tower = SiglipTower(weights, "model.vision_model", outer.tiling, connector)
    return PerceivingDecoder(text, tower, tower.traits)


SMOLVLM = Family(("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), SmolVlmConfig, build)
