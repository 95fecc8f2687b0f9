"""The recurrent operations, over one whole sequence and in double precision."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from greenroom.kernels.operations.recurrent import Decay


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    taps = weight.double().reshape(-1, x.shape[1])
    windows = pad(x.double(), (0, 0, len(taps) - 1, 0)).unfold(0, len(taps), 1)
    return silu((windows * taps.T).sum(-1) + (0 if bias is None else bias)).float()


def selective_scan(x: Tensor, steps: Tensor, keys: Tensor, queries: Tensor, log_rates: Tensor, skip: Tensor) -> Tensor:
    rates = log_rates.double().exp().reshape(keys.shape[1], -1)
    state, rows = torch.zeros_like(rates), []
    for value, step, key, query in zip(x, softplus(steps.double()), keys.double(), queries.double(), strict=True):
        state = state * (-step * rates).exp() + torch.outer(key, step * value)
        rows.append(query @ state + skip * value)
    return torch.stack(rows).float()


def grouped_scan(
    x: Tensor,
    steps: Tensor,
    keys: Tensor,
    queries: Tensor,
    decay: Decay,
    skip: Tensor,
    *,
    groups: int,
    step_range: tuple[float, float],
) -> Tensor:
    heads = steps.shape[1]
    steps = softplus(steps.double() + decay.step_bias).clamp(*step_range)[..., None, None]
    values, keys, queries = _by_head(x, heads, heads), _by_head(keys, groups, heads), _by_head(queries, groups, heads)
    state, rows = torch.zeros(()), []
    for value, step, key, query in zip(values, steps, keys, queries, strict=True):
        state = state * _kept(step, decay) + key.mT @ (step * value)
        rows.append(query @ state + skip[:, None, None] * value)
    return torch.stack(rows).flatten(1).float()


def delta_rule(
    values: Tensor, steps: Tensor, keys: Tensor, queries: Tensor, decay: Decay, strengths: Tensor, *, groups: int
) -> Tensor:
    heads = steps.shape[1]
    steps = softplus(steps.double() + decay.step_bias)[..., None, None]
    values, strengths = _by_head(values, heads, heads), _by_head(strengths, heads, heads).sigmoid()
    keys, queries = _unit(_by_head(keys, groups, heads)), _unit(_by_head(queries, groups, heads))
    state, rows = torch.zeros(heads, keys.shape[-1], values.shape[-1]), []
    for value, step, key, query, strength in zip(values, steps, keys, queries, strengths, strict=True):
        state = state * _kept(step, decay)
        state = state + key.mT @ (strength * (value - key @ state))
        rows.append(query @ state * query.shape[-1] ** -0.5)
    return torch.stack(rows).flatten(1).float()


def _by_head(x: Tensor, parts: int, heads: int) -> Tensor:
    """[token, head, 1, dimension], where neighbouring heads share each of a row's parts."""
    return x.double().reshape(len(x), parts, 1, -1).repeat_interleave(heads // parts, 1)


def _kept(step: Tensor, decay: Decay) -> Tensor:
    return (-step * decay.log_rates.double().exp()[:, None, None]).exp()


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
