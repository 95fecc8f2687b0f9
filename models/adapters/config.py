"""An adapter's config. Its tensors say which layers it changes, so all that is needed of this is each one's scale."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from greenroom.messages.base import UNREADABLE
from greenroom.models.adapters.files import CONFIG_FILE
from greenroom.models.errors import AdapterError

Rank = Annotated[int, msgspec.Meta(gt=0)]
Alpha = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]
T = TypeVar("T")

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "lora_bias": "a trained bias",
    "modules_to_save": "a fully trained module",
    "trainable_token_indices": "training the embeddings of tokens",
    "layer_replication": "repeating layers",
}
# PEFT names each variant `use_...` or `..._config`. These don't change the forward pass, or do so by the tensors alone.
_HARMLESS = {"use_rslora", "runtime_config", "megatron_config", "eva_config", "corda_config", "astra_config"}
_HARMLESS |= {"loftq_config", "lora_ga_config"}
_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig(msgspec.Struct, frozen=True):
    """fan_in_fan_out describes the base's weights, and changes nothing about the factors."""

    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, Alpha] | None = None
    target_parameters: list[str] | None = None
    init_lora_weights: bool | str = True

    def rank(self, target: str) -> int:
        return _first_match(self.rank_pattern, target, self.r)

    def scale(self, target: str) -> float:
        rank = self.rank(target)
        return _first_match(self.alpha_pattern, target, self.lora_alpha) / (
            math.sqrt(rank) if self.use_rslora else rank
        )

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters or ())


def read_config(folder: Path) -> LoraConfig:
    try:
        options = msgspec.json.decode((folder / CONFIG_FILE).read_bytes(), type=dict[str, Any])
        _refuse_variants(options)
        config = msgspec.convert(options, LoraConfig)
    except OSError as error:
        raise AdapterError(f"can't read the adapter's {CONFIG_FILE}: {error.strerror}") from None
    except UNREADABLE as error:
        raise AdapterError(f"{CONFIG_FILE} is not valid: {error}") from None
    start = config.init_lora_weights
    if isinstance(start, str) and start.lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights is {start!r}, so the adapter was trained on a changed base model: save it as plain "
            "LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    return config


def _refuse_variants(options: Mapping[str, Any]) -> None:
    if (kind := options.get("peft_type")) != "LORA":
        raise AdapterError(f"only LoRA adapters are supported, and {CONFIG_FILE}'s peft_type is {kind}")
    for key in (key for key, value in options.items() if value and key not in _HARMLESS):
        if key in _UNSUPPORTED or key.startswith("use_") or key.endswith("_config"):
            variant = _UNSUPPORTED.get(key, "this variant of LoRA")
            raise AdapterError(f"{CONFIG_FILE} sets {key}, but {variant} is not supported")


def _first_match(values: Mapping[str, T] | None, target: str, default: T) -> T:
    """A key is a regular expression for the end of a name."""
    try:
        return next((x for key, x in (values or {}).items() if re.match(rf"(.*\.)?({key})$", target)), default)
    except re.error as error:
        raise AdapterError(f"{CONFIG_FILE} has a pattern that is not a regular expression: {error}") from None
