"""Adapters, a row at a time."""

from collections.abc import Sequence

from torch import Tensor

from greenroom.kernels.operations.adapters import Patch


def adapt(x: Tensor, product: Tensor, patches_by_row: Sequence[Sequence[Patch]]) -> Tensor:
    """`product` is `x` times a matrix. Each row has the patches that its adapter has for that matrix."""
    out = product.clone()
    for row, patches in enumerate(patches_by_row):
        for patch in patches:
            inner = patch.scale * (patch.down.to(x.dtype) @ x[row])
            out[row, patch.first_output : patch.end_output] += patch.up.to(x.dtype) @ inner
    return out
