"""Attention whose cache holds one latent and one rotary key for each token, shared by all the heads.

A head's key and value are projections of the latent. They are never formed: its query is projected into the latents'
space instead, and its result out of it. Prefill and decode both do this, so bits don't depend on chunking.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from greenroom.kernels.operations.tensors import PackedMatrix
from greenroom.messages.model import KVCoding

_HEAD_ROWS_MULTIPLE = 64  # No device packs rows together across such a boundary.


class LatentPages(NamedTuple):
    data: Tensor  # [page, elements]: the page's latents as [token, rank], then its keys as [token, rotary_dim].
    group: int
    rank: int
    rotary_dim: int
    coding: KVCoding | None = None  # With one, the elements are the vectors' bytes, in the device's own order.


def rows_per_head(outputs: int) -> int:
    """How far apart the heads' matrices start in the weight of `project_heads`."""
    return outputs + -outputs % _HEAD_ROWS_MULTIPLE


class LatentOperations(Protocol):
    def project_heads(self, x: Tensor, weight: PackedMatrix, outputs: int) -> Tensor:
        """Each head of `x`, which is `weight.inputs` wide, times a matrix of its own with so many outputs."""

    def store(self, latents: Tensor, keys: Tensor, cache: LatentPages) -> None:
        """Writes each token's latent and its rotary key, which has been turned already."""

    def attend(self, queries: Tensor, rotary_queries: Tensor, cache: LatentPages, scale: float) -> Tensor:
        """Each head's weighted mean of the latents up to and including its token's own.

        A score is `scale * (query . latent + rotary_query . key)`.
        """
