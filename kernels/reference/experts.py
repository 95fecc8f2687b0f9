"""Routing and experts, a row at a time."""

import torch
from torch import Tensor

from greenroom.kernels import reference
from greenroom.kernels.operations import Activation
from greenroom.kernels.operations.experts import ClampedSwiglu, Routing


def route(
    logits: Tensor, routing: Routing, correction: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's experts, rising, and their weights."""
    scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
    keys = (logits if correction is None else scores + correction).reshape(len(logits), routing.groups, -1)
    open_groups = _best(keys.topk(routing.group_best).values.sum(-1), routing.top_groups)
    is_open = torch.zeros(keys.shape[:2], dtype=torch.bool).scatter(1, open_groups, True)
    experts = _best(keys.where(is_open[..., None], -torch.inf).flatten(1), routing.top).sort().values
    weights = scores.gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return experts, weights * routing.scale * (1 if scales is None else scales[experts])


def mix(
    x: Tensor,
    choices: tuple[Tensor, Tensor],
    gate_and_up: Tensor,
    down: Tensor,
    activation: Activation | ClampedSwiglu,
    *,
    biases: tuple[Tensor, Tensor] | None = None,
    weighs_input: bool = False,
) -> Tensor:
    """The matrices are [expert, output, input], and their biases [expert, output]."""
    out = torch.zeros_like(x)
    for row, (experts, weights) in enumerate(zip(*choices, strict=True)):
        for expert, weight in zip(experts, weights, strict=True):
            before, after = (weight, 1) if weighs_input else (1, weight)
            up_bias, down_bias = (None, None) if biases is None else (bias[expert] for bias in biases)
            gate, up = reference.matmul(x[row] * before, gate_and_up[expert], up_bias).chunk(2)
            out[row] += reference.matmul(_gated(gate, up, activation), down[expert], down_bias) * after
    return out


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _gated(gate: Tensor, up: Tensor, activation: Activation | ClampedSwiglu) -> Tensor:
    if isinstance(activation, str):
        return reference.activate(gate, activation) * up
    alpha, limit = activation
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
