"""From a config to the model that it describes."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from greenroom.kernels.operations import Operations
from greenroom.messages.model import Precision, Quantization
from greenroom.models.cache import Cache
from greenroom.models.config import Config, parse_config
from greenroom.models.errors import ModelError
from greenroom.models.families.llama import Llama
from greenroom.models.weights import Weights


class Model(Protocol):
    vocab_size: int
    context_tokens: int

    def __call__(self, ops: Operations) -> None:
        """Issues one forward pass, from the embedding to the picks."""


# Keyed by the name under `architectures` in config.json, whose text each family parses for itself.
FAMILIES: dict[str, Callable[[bytes, Weights, Cache], Model]] = {
    "LlamaForCausalLM": Llama,
}


class Blueprint(NamedTuple):
    """A model that has declared its weights and its cache, but has memory for neither."""

    model: Model
    weights: Weights
    cache: Cache


def find_architecture(config: Config) -> str:
    for architecture in config.architectures or ():
        if architecture in FAMILIES:
            return architecture
    named = ", ".join(config.architectures or ["(none named)"])
    raise ModelError(f"the architecture {named} is not supported; the supported ones are {', '.join(FAMILIES)}")


def build(config_json: bytes, precision: Precision, quantization: Quantization | None) -> Blueprint:
    config = parse_config(config_json, Config)
    family = FAMILIES[find_architecture(config)]
    if config.quantization_config is not None:
        raise ModelError("quantized checkpoints are not supported, and config.json has a quantization_config")
    dtype = {"bfloat16": torch.bfloat16, "float32": torch.float32}[precision]
    weights, cache = Weights(quantization or precision), Cache(dtype)
    return Blueprint(family(config_json, weights, cache), weights, cache)
