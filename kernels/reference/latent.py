"""Latent attention, on one sequence and plain matrices."""

import torch
from torch import Tensor


def project_heads(x: Tensor, weights: Tensor) -> Tensor:
    """The weights are [head, output, input]."""
    heads = x.double().reshape(len(x), len(weights), -1)
    return torch.einsum("rhi,hoi->rho", heads, weights.double()).flatten(1).float()


def attend(queries: Tensor, rotary_queries: Tensor, latents: Tensor, keys: Tensor, scale: float) -> Tensor:
    """The queries are those of the sequence's last tokens."""

    def scores(queries: Tensor, keys: Tensor) -> Tensor:
        return queries.double().reshape(len(queries), -1, keys.shape[1]) @ keys.double().T

    positions = torch.arange(len(latents))
    ahead = positions > positions[-len(queries) :, None, None]
    weights = ((scores(queries, latents) + scores(rotary_queries, keys)) * scale).masked_fill(ahead, -torch.inf)
    return (weights.softmax(-1) @ latents.double()).flatten(1).float()
