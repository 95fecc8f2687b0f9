"""From a config to transformers' model, with no memory for its parameters."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights

from greenroom.models.config import parse_config
from greenroom.models.fallback.interfaces import IMPLEMENTATION
from greenroom.models.fallback.stage import Unsupported, one_thread

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def define(config_json: bytes, code_folder: Path | None) -> Any:
    """The checkpoint's own classes are used only if their folder is given."""
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity(logging.ERROR)
    fields = parse_config(config_json, dict[str, Any])
    config_class = _remote_class(fields, "AutoConfig", code_folder) or _config_class(fields)
    config = config_class.from_dict({**fields, "dtype": "float32", "torch_dtype": "float32"})
    _check_config(config)
    model_class = _remote_class(fields, "AutoModelForCausalLM", code_folder) or _model_class(fields, config)
    config._attn_implementation = IMPLEMENTATION
    # Unlike building on the meta device, this lets the model compute its buffers, such as RoPE's frequencies.
    hook: Any = nn.modules.module.register_module_parameter_registration_hook
    with hook(_without_memory), no_init_weights(), one_thread():
        model = model_class(config)
    _check_model(model)
    model.tie_weights()
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._experts_implementation = IMPLEMENTATION
    return model.eval()


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(torch.empty(parameter.shape, device="meta"), False)


def _remote_class(fields: dict[str, Any], role: str, code_folder: Path | None) -> Any:
    reference = (fields.get("auto_map") or {}).get(role)
    return get_class_from_dynamic_module(reference, code_folder) if reference and code_folder else None


def _config_class(fields: dict[str, Any]) -> Any:
    model_type = fields.get("model_type", "")
    if model_type not in transformers.CONFIG_MAPPING:
        raise _undefined(fields, f"transformers {transformers.__version__} has no model_type {model_type!r}")
    return transformers.CONFIG_MAPPING[model_type]


def _model_class(fields: dict[str, Any], config: Any) -> Any:
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # Another class may share the model_type, and have layers that this one would silently leave out.
    if not model_class or model_class.__name__.lower() not in map(str.lower, config.architectures):
        raise _undefined(fields, "transformers doesn't define it as a decoder that generates text")
    return model_class


def _undefined(fields: dict[str, Any], reason: str) -> Unsupported:
    if fields.get("auto_map"):
        reason += ". The checkpoint has code of its own, which runs only with --trust-remote-code"
    return Unsupported(reason)


def _check_config(config: Any) -> None:
    """This and the next give the usual obstacles their names. A rehearsal would find only their effects."""
    if config.is_encoder_decoder:
        raise Unsupported("it has an encoder")
    config = config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise Unsupported(f"it has layers of type {', '.join(sorted(others))}")
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        raise Unsupported("it uses LongRoPE, which transformers switches by the longest sequence of a batch")


def _check_model(model: Any) -> None:
    if getattr(model, "_is_stateful", False):
        raise Unsupported("it has recurrent layers")
    if getattr(model.config, "alibi", False) or any("alibi" in name for name in vars(type(model.base_model))):
        raise Unsupported("it uses ALiBi")
    if not (getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0) > 0:
        raise Unsupported("its config has no max_position_embeddings")
