"""Our entries in transformers' tables of attention, mask and expert functions."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from greenroom.models.fallback.stage import AttentionCall, Mask, Unsupported, current_stage

IMPLEMENTATION = "greenroom"


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **arguments: Any
) -> tuple[Tensor, None]:
    if len(query) != 1 or key.shape[2] != query.shape[2]:
        raise Unsupported("its attention doesn't have one query and one key for each token")
    causal = arguments.pop("is_causal", None)
    causal = getattr(module, "is_causal", True) if causal is None else causal
    queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
    call = AttentionCall(queries, keys, values, attention_mask, causal, arguments)
    return current_stage.get().attend(call)[None], None


def _mask(*, mask_function: Any, local_size: int | None = None, **sizes: Any) -> Mask:
    return Mask(mask_function, local_size)


def _mix_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return current_stage.get().mix_experts(module, hidden_states, top_k_index, top_k_weights)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
ExpertsInterface.register(IMPLEMENTATION, _mix_experts)
