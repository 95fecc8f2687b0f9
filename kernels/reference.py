"""Slow and obvious versions of the operations, on one sequence and plain matrices. Only tests use them."""

import torch
from torch import Tensor

from greenroom.kernels.step import Chunk
from greenroom.messages.sampling import Sampling

GREEDY_BELOW_TEMPERATURE = 1e-5


def embed(table: Tensor, tokens: Tensor) -> Tensor:
    return table[tokens].float()


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.double() @ weight.double().T).float()
    return product if bias is None else product + bias


def quantize_inputs(x: Tensor) -> Tensor:
    """What is left of a quantized matmul's inputs: each rotated group of 64 as bytes."""
    rotation = torch.ones(1, 1, dtype=torch.float64)
    while len(rotation) < 64:
        rotation = torch.kron(torch.tensor([[1, 1], [1, -1]]), rotation)
    groups = torch.nn.functional.pad(x.double(), (0, -x.shape[1] % 64)).reshape(len(x), -1, 64) @ rotation
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((groups / scales).round() * scales @ rotation / 64).flatten(1)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return gate * torch.sigmoid(gate) * up


def rope_angles(frequencies: Tensor, positions: Tensor) -> Tensor:
    angles = torch.outer(positions.float(), frequencies).double()
    return torch.cat([angles.cos(), angles.sin()], -1).float()


def rope(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    first, second = x.reshape(len(x), -1, angles.shape[1]).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1)


def attend(queries: Tensor, keys: Tensor, values: Tensor, head_dim: int, scale: float) -> Tensor:
    """Causal attention over a whole sequence. Neighbouring query heads share a KV head."""
    group_size = queries.shape[1] // keys.shape[1]
    queries, keys, values = (x.double().reshape(len(x), -1, head_dim).transpose(0, 1) for x in (queries, keys, values))
    scores = queries @ keys.repeat_interleave(group_size, 0).mT * scale
    weights = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1)
    return (weights @ values.repeat_interleave(group_size, 0)).transpose(0, 1).flatten(1).float()


def edit_logits(logits: Tensor, chunk: Chunk, sampling: Sampling) -> Tensor:
    logits = logits.clone()
    if chunk.allowed is not None:
        mask = int.from_bytes(chunk.allowed, "little")
        logits[[token for token in range(len(logits)) if not mask >> token & 1]] = -torch.inf
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    logits[list(chunk.banned)] = -torch.inf
    for token, count in (chunk.counts or {}).items():
        logits[token] *= 1 / sampling.repetition_penalty if logits[token] > 0 else sampling.repetition_penalty
        logits[token] -= sampling.frequency_penalty * count + sampling.presence_penalty * (count > 0)
    return logits


def sampling_distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """The probability with which each token is picked from one row of logits."""
    order = logits.argsort(descending=True, stable=True)
    weights = torch.zeros(len(logits), dtype=torch.float64)
    if sampling.temperature >= GREEDY_BELOW_TEMPERATURE:
        weights = ((logits[order].double() - logits.max()) / sampling.temperature).exp()
        weights[weights < sampling.min_p] = 0
        weights[sampling.top_k or len(weights) :] = 0
        weights[weights.cumsum(0) - weights >= sampling.top_p * weights.sum()] = 0
    weights[0] = 1
    return (weights / weights.sum())[order.argsort()]
