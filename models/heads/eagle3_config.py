"""An EAGLE-3 head's config.json: a flat one, as EAGLE and SpecForge write it, or a nested one, as speculators does."""

import json
from collections.abc import Container
from typing import Any

import msgspec

from greenroom.messages.model import AttentionKind
from greenroom.models.config import SLIDING, Count, Natural, convert_config, parse_config, sliding
from greenroom.models.errors import ModelError
from greenroom.models.heads.head import METHOD_KEY
from greenroom.models.layers.standard import StandardConfig


class Eagle3Config(StandardConfig, frozen=True, kw_only=True):
    refused = ("parallel_drafting",)

    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    eagle_aux_hidden_state_layer_ids: tuple[Natural, ...] | None = None  # The layers whose inputs it reads.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[str, ...] | None = None
    sliding_window: Count | None = None
    # No config says these. They follow from which tensors there are.
    layer_name: str
    has_embedding: bool
    has_lm_head: bool
    has_qk_norms: bool
    has_fc_bias: bool

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        return sliding(self.sliding_window if SLIDING in (self.layer_types or ()) else None)


class _Extras(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: tuple[Natural, ...] | None = None  # The layers whose outputs it reads.
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False


class _Nesting(msgspec.Struct):
    speculators_model_type: str = "eagle3"
    transformer_layer_config: dict[str, Any] = {}
    eagle_config: _Extras | None = None


def flattened(config_json: bytes, tensors: Container[str]) -> bytes:
    """As `Eagle3Config` reads it, so that the head can be built again without its checkpoint."""
    options = parse_config(config_json, dict[str, Any])
    nesting = convert_config(options, _Nesting)
    extras, layer = nesting.eagle_config or _Extras(), "midlayer" if _is_eagle3(tensors, "midlayer") else "layers.0"
    if nesting.speculators_model_type != "eagle3":
        raise ModelError(f"it is a speculator of the type {nesting.speculators_model_type!r}, not an EAGLE-3 head")
    if not _is_eagle3(tensors, layer):
        raise ModelError("it is not an EAGLE-3 head: it has no hidden_norm.weight, in midlayer or in layers.0")
    if not extras.use_aux_hidden_state:
        raise ModelError("config.json turns use_aux_hidden_state off, which is not supported")
    options |= nesting.transformer_layer_config
    if (outputs := extras.eagle_aux_hidden_state_layer_ids) and not options.get("eagle_aux_hidden_state_layer_ids"):
        options["eagle_aux_hidden_state_layer_ids"] = [number + 1 for number in outputs]
    found = {
        METHOD_KEY: "eagle3",
        "architectures": ["Eagle3"],
        "norm_before_fc": extras.norm_before_fc or options.get("norm_before_fc", False),
        "layer_name": layer,
        "has_embedding": "embed_tokens.weight" in tensors,
        "has_lm_head": "lm_head.weight" in tensors,
        "has_qk_norms": f"{layer}.self_attn.q_norm.weight" in tensors,
        "has_fc_bias": "fc.bias" in tensors,
    }
    return json.dumps(options | found).encode()


def _is_eagle3(tensors: Container[str], layer: str) -> bool:
    return f"{layer}.hidden_norm.weight" in tensors
