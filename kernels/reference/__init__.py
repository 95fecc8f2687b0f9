"""Slow and obvious versions of the operations, on one sequence and plain matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom.kernels.operations import Activation
from greenroom.kernels.step import Chunk, biases_of
from greenroom.messages.media import Span
from greenroom.messages.model import AttentionKind, first_visible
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


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, span: int | None = None) -> Tensor:
    spans = x.reshape(len(x), -1, span or x.shape[1])
    normed = spans * torch.rsqrt(spans.square().mean(-1, keepdim=True) + epsilon)
    return (normed if weight is None else normed * weight.view(-1, spans.shape[2])).flatten(1)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    normed = rms_norm(x.double() - x.double().mean(-1, keepdim=True), weight, epsilon)
    return (normed if bias is None else normed + bias).float()


def activate(x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
    x = x.double()
    activated = {
        "silu": x * x.sigmoid(),
        "gelu_tanh": torch.nn.functional.gelu(x, approximate="tanh"),
        "gelu": torch.nn.functional.gelu(x),
        "relu": x.relu(),
        "relu2": x.relu().square(),
        "sigmoid": x.sigmoid(),
    }[kind]
    return (activated if times is None else activated * times).float()


def scale_by_position(x: Tensor, positions: Tensor, period: int, factor: float) -> Tensor:
    return x * (1 + factor * ((positions[:, None] + 1) // period).double().log1p()).float()


def cap(x: Tensor, softcap: float | None) -> Tensor:
    return x if softcap is None else softcap * (x / softcap).tanh()


def rope_angles(frequencies: Tensor, positions: Tensor, scale: float = 1.0) -> Tensor:
    angles = torch.outer(positions.float(), frequencies).double()
    return torch.cat([angles.cos(), angles.sin()], -1).float() * scale


def rope(x: Tensor, angles: Tensor, head_dim: int | None = None) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    heads = x.reshape(len(x), -1, head_dim or angles.shape[1])
    (first, second), rest = heads[..., : angles.shape[1]].chunk(2, -1), heads[..., angles.shape[1] :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).flatten(1)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    head_dim: int,
    scale: float,
    *,
    kind: AttentionKind = "full",
    window: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    spans: Sequence[Span] = (),
) -> Tensor:
    """Attention over a whole sequence, or across to another's keys. Neighbouring query heads share a KV head."""
    group_size, positions = queries.shape[1] // keys.shape[1], torch.arange(len(keys))
    first = torch.tensor([first_visible(kind, window, position) for position in range(len(queries))])
    last = torch.arange(len(queries))
    for span in spans:
        if span.whole:
            last[span.start : span.end] = span.end - 1
    hidden = (positions < first[:, None]) | (positions >= window if kind == "cross" else positions > last[:, None])
    queries, keys, values = (x.double().reshape(len(x), -1, head_dim).transpose(0, 1) for x in (queries, keys, values))
    scores = cap(queries @ keys.repeat_interleave(group_size, 0).mT * scale, softcap).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(first), 1)], -1)
    weights = scores.softmax(-1)[..., : len(positions)]
    return (weights @ values.repeat_interleave(group_size, 0)).transpose(0, 1).flatten(1).float()


def edit_logits(logits: Tensor, chunk: Chunk, sampling: Sampling) -> Tensor:
    logits = logits.clone()
    if chunk.allowed is not None:
        mask = int.from_bytes(chunk.allowed, "little")
        logits[[token for token in range(len(logits)) if not mask >> token & 1]] = -torch.inf
    for token, bias in biases_of(sampling).T.tolist():
        logits[int(token)] += bias
    logits[list(chunk.banned)] = -torch.inf
    for token, count in (chunk.counts or {}).items():
        logits[token] *= 1 / sampling.repetition_penalty if logits[token] > 0 else sampling.repetition_penalty
        logits[token] -= sampling.frequency_penalty * count + sampling.presence_penalty * (count > 0)
    if chunk.rivals and logits[chunk.rivals :].double().logsumexp(0) > logits[: chunk.rivals].max():
        logits[: chunk.rivals] = -torch.inf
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
