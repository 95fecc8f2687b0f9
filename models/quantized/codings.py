"""How each part of a quantized model is held. The model's layout depends on it, so the manifest carries it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from greenroom.kernels.operations.codes import Coding
from greenroom.models.quantized.matrices import CodedMatrix


class PartCoding(NamedTuple):
    """Parts can be stacked in one matrix if they agree in this."""

    format: Coding | Literal["float16"]
    orders_digest: str = ""


# By the name of a part, which a layer's experts share. A part with none is held in the model's precision.
Codings = Mapping[str, PartCoding]


def common_coding(stacks: Sequence[Sequence[CodedMatrix]]) -> PartCoding | None:
    """What holds all of these exactly, if anything does. Each stack is one matrix, such as an expert's gate and up."""
    codings = [matrix.coding for stack in stacks for matrix in stack]
    if len({(x.element, x.group, x.scale) for x in codings}) > 1:
        return None
    digest = hashlib.sha256()
    for stack in stacks:
        orders = {_order_bytes(matrix) for matrix in stack}
        if len(orders) > 1:
            return None
        digest.update(orders.pop())
    zero_points, reordered = any(x.zero_points for x in codings), any(x.reordered for x in codings)
    return PartCoding(codings[0]._replace(zero_points=zero_points, reordered=reordered), digest.hexdigest()[:16])


def _order_bytes(matrix: CodedMatrix) -> bytes:
    order = matrix.read_order()
    return b"" if order is None else order.numpy().tobytes()
