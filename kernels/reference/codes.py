"""The plain matrix that coded rows stand for. Loading uses it too, for those that must be expanded."""

import torch
from torch import Tensor

from greenroom.kernels.operations.codes import ELEMENT_BITS, CodedRows, Coding, Element

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def values(element: Element) -> Tensor:
    """Of each code."""
    codes = torch.arange(1 << ELEMENT_BITS[element]).to(torch.uint8)
    if element == "e2m1":
        return torch.cat([torch.tensor(_E2M1), -torch.tensor(_E2M1)])
    return (codes.view(torch.float8_e4m3fn) if element == "e4m3" else codes).float()


def dequantize(rows: CodedRows, coding: Coding, order: Tensor | None = None) -> Tensor:
    """float32 [rows, inputs], with each column at the input that it multiplies."""
    group_of = torch.arange(rows.codes.shape[1]) // coding.group
    weight = values(coding.element).double()[rows.codes.long()]
    if rows.zeros is not None:
        weight -= rows.zeros.double()[:, group_of]
    elif coding.element.startswith("uint"):
        weight -= 1 << (ELEMENT_BITS[coding.element] - 1)
    weight *= rows.scales[:, group_of]
    if rows.row_scales is not None:
        weight *= rows.row_scales[:, None]
    return (weight if order is None else weight[:, order.argsort()]).float()
