"""From a config to the model that it describes."""

import importlib
import pkgutil
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from greenroom.kernels.device import Device
from greenroom.kernels.devices import Choice, open_device
from greenroom.messages.layout import Rank
from greenroom.messages.model import KVCoding, Precision, Quantization
from greenroom.models import families
from greenroom.models.cache import Cache
from greenroom.models.config import Config, parse_config, parse_decoder_config, read_config
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model, Stager
from greenroom.models.heads.eagle3 import Eagle3
from greenroom.models.heads.eagle3_config import Eagle3Config
from greenroom.models.heads.head import METHOD_KEY, Mounted
from greenroom.models.layers.decoder import Decoder
from greenroom.models.pooling.bert import ENCODERS, Bert
from greenroom.models.pooling.pooled import Pooled
from greenroom.models.pooling.recipe import find_recipe, has_modules, with_recipe
from greenroom.models.pooling.trunk import DecoderTrunk, Trunk
from greenroom.models.quantized.codings import Codings
from greenroom.models.share import Share
from greenroom.models.weights import Weights

ENTRY_POINT_GROUP = "greenroom.families"

_CLASSIFIER = "ForSequenceClassification"
_POOLING_ARCHITECTURE = re.compile(rf"(\w+?)(?:Text)?(Model|ForMaskedLM|ForPreTraining|{_CLASSIFIER})")


class Blueprint(NamedTuple):
    """A model that has declared its weights and its cache, but has memory for neither."""

    model: Model | Stager
    weights: Weights
    cache: Cache


@cache
def own_families() -> dict[str, Family[Any]]:
    """By architecture: every `Family` that a module of the `families` package holds."""
    names = (f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__))
    found = (x for name in names for x in vars(importlib.import_module(name)).values() if isinstance(x, Family))
    return {architecture: family for family in found for architecture in family.architectures}


def find_architecture(config: Config) -> str:
    """One that has a family, if there is one."""
    if not config.architectures:
        raise ModelError("config.json names no architecture")
    return next(filter(has_family, config.architectures), config.architectures[0])


def has_family(architecture: str) -> bool:
    return architecture in own_families() or architecture in _plugins()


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


def with_pooling(config_json: bytes, folder: Path) -> bytes:
    """The same config, with a recipe if its architecture or its files are those of a model that pools."""
    architecture = find_architecture(parse_config(config_json, Config))
    if has_modules(folder) or (not has_family(architecture) and _find_trunk(architecture)):
        return with_recipe(config_json, folder, classifies=architecture.endswith(_CLASSIFIER))
    return config_json


def find_device(choice: Choice = "cpu") -> Device:
    try:
        return open_device(choice)
    except ValueError as error:
        raise ModelError(str(error)) from None


def build(
    config_json: bytes,
    precision: Precision,
    quantization: Quantization | None,
    device: Device | None = None,
    code_folder: Path | None = None,
    kv_coding: KVCoding | None = None,
    codings: Codings | None = None,
    target: Blueprint | None = None,
    rank: Rank = Rank(),  # noqa: B008
) -> Blueprint:
    """`code_folder` is the checkpoint's, if its own code is trusted. Only a model with no family uses that.

    A model that drafts for a `target` lies after it, in the same memory for weights and in the same pages.
    """
    architecture = find_architecture(parse_config(config_json, Config))
    share = Share(rank)
    weights = Weights(precision, quantization, device or find_device(), codings, share)
    weights.size_bytes = target.weights.size_bytes if target else 0
    cache = Cache(getattr(torch, precision), kv_coding, target.cache if target else None, share)
    model: Model | Stager
    if target and (method := parse_config(config_json, dict[str, Any]).get(METHOD_KEY)):
        model = _build_head(method, architecture, config_json, weights, cache, target.model)
    elif recipe := find_recipe(config_json):
        model = Pooled(_build_trunk(architecture, config_json, weights, cache), recipe, weights, cache)
    elif has_family(architecture):
        family = find_family(architecture)
        model = family.build(parse_decoder_config(config_json, family.config), weights, cache)
    else:
        from greenroom.models.fallback.model import Fallback  # It imports transformers, which takes seconds.

        model = Fallback(architecture, config_json, code_folder, weights, cache)
    share.check(architecture)
    return Blueprint(model, weights, cache)


def _find_trunk(architecture: str) -> str | None:
    """The encoder, or the family's architecture, that has the same layers under another head."""
    stem = found[1] if (found := _POOLING_ARCHITECTURE.fullmatch(architecture)) else ""
    relatives = (architecture, f"{stem}ForCausalLM", f"{stem}LMHeadModel")
    return stem if stem in ENCODERS else next(filter(has_family, relatives), None)


def _build_trunk(architecture: str, config_json: bytes, weights: Weights, cache: Cache) -> Trunk:
    name = _find_trunk(architecture)
    if name in ENCODERS:
        return Bert(parse_decoder_config(config_json, ENCODERS[name]), weights, cache)
    if name:
        family = find_family(name)
        headless = replace(parse_decoder_config(config_json, family.config), tie_word_embeddings=True)
        if isinstance(model := family.build(headless, weights, cache), Decoder):
            return DecoderTrunk(model)
    raise ModelError(f"{architecture} can't pool: only {', '.join(ENCODERS)} and the decoders that have a family can")


def _build_head(
    method: str, architecture: str, config_json: bytes, weights: Weights, cache: Cache, model: Model | Stager
) -> Mounted:
    if not isinstance(model, Decoder):
        raise ModelError(
            "a head reads hidden states, which the fallback doesn't give, nor any model that isn't a Decoder"
        )
    if model.share.layout.pipeline > 1:
        raise ModelError("a head reads hidden states, which --pipeline-parallel-size leaves on other ranks")
    if method == "eagle3":
        return Mounted(Eagle3(parse_decoder_config(config_json, Eagle3Config), weights, cache, model), model)
    family = find_family(architecture)
    if family.build_multi_token is None:
        raise ModelError(f"the family of {architecture} defines none")
    config = parse_decoder_config(config_json, family.config)
    return Mounted(family.build_multi_token(config, weights, cache, model), model)


def preload(folder: Path, *, trust_code: bool) -> None:
    """Does what is slow about building a checkpoint's model, so that no fork need do it. Loading reports any fault."""
    with suppress(ModelError):
        config_json = with_pooling(read_config(folder), folder)
        if not (find_recipe(config_json) or has_family(find_architecture(parse_config(config_json, Config)))):
            build(config_json, "float32", None, code_folder=folder if trust_code else None)


@cache
def _plugins() -> dict[str, EntryPoint]:
    return {plugin.name: plugin for plugin in entry_points(group=ENTRY_POINT_GROUP)}
