"""From a config to the model that it describes."""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

import torch

from greenroom.kernels.device import Device
from greenroom.kernels.devices import Choice, open_device
from greenroom.messages.model import Precision, Quantization
from greenroom.models import families
from greenroom.models.cache import Cache
from greenroom.models.config import Config, parse_config, parse_decoder_config
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.weights import Weights

ENTRY_POINT_GROUP = "greenroom.families"


class Blueprint(NamedTuple):
    """A model that has declared its weights and its cache, but has memory for neither."""

    model: Model
    weights: Weights
    cache: Cache


@cache
def own_families() -> dict[str, Family[Any]]:
    """By architecture: every `Family` that a module of the `families` package holds."""
    names = (f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__))
    found = (x for name in names for x in vars(importlib.import_module(name)).values() if isinstance(x, Family))
    return {architecture: family for family in found for architecture in family.architectures}


def find_architecture(config: Config) -> str:
    supported = {*own_families(), *_plugins()}
    for architecture in config.architectures or ():
        if architecture in supported:
            return architecture
    named = ", ".join(config.architectures or ["(none named)"])
    raise ModelError(
        f"the architecture {named} is not supported; the supported ones are {', '.join(sorted(supported))}"
    )


def find_family(architecture: str) -> Family[Any]:
    """Another package's family takes the place of ours. It is imported only for a model that needs it."""
    plugin = _plugins().get(architecture)
    if plugin is None:
        return own_families()[architecture]
    try:
        family = plugin.load()
    except Exception as error:
        raise ModelError(f"can't import {plugin.value}, the entry point for {architecture}: {error!r}") from error
    if not isinstance(family, Family) or architecture not in family.architectures:
        raise ModelError(f"the entry point {plugin.value} is not a Family that names {architecture}")
    return family


def find_device(choice: Choice = "cpu") -> Device:
    try:
        return open_device(choice)
    except ValueError as error:
        raise ModelError(str(error)) from None


def build(
    config_json: bytes, precision: Precision, quantization: Quantization | None, device: Device | None = None
) -> Blueprint:
    config = parse_config(config_json, Config)
    family = find_family(find_architecture(config))
    if config.quantization_config is not None:
        raise ModelError("quantized checkpoints are not supported, and config.json has a quantization_config")
    weights, cache = Weights(precision, quantization, device or find_device()), Cache(getattr(torch, precision))
    return Blueprint(family.build(parse_decoder_config(config_json, family.config), weights, cache), weights, cache)


@cache
def _plugins() -> dict[str, EntryPoint]:
    return {plugin.name: plugin for plugin in entry_points(group=ENTRY_POINT_GROUP)}
