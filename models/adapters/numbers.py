"""A stored tensor's numbers, read without torch."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from greenroom.models.errors import AdapterError
from greenroom.models.headers import Entry

Floats = NDArray[np.float32]

_STORED = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_STRETCH_ELEMENTS = 1 << 20


def require_floats(name: str, tensor: Entry) -> None:
    if tensor.dtype not in _STORED:
        raise AdapterError(f"{name} is stored as {tensor.dtype}; the supported types are {', '.join(_STORED)}")
    if tensor.size_bytes != math.prod(tensor.shape) * np.dtype(_STORED[tensor.dtype]).itemsize:
        raise AdapterError(f"{tensor.file.name} is corrupt: the size of {name} doesn't fit its shape")


def read_whole(tensor: Entry) -> Floats:
    return _read(tensor, 0, math.prod(tensor.shape)).reshape(tensor.shape)


def read_stretches(tensor: Entry) -> Iterator[Floats]:
    elements = math.prod(tensor.shape)
    for first in range(0, elements, _STRETCH_ELEMENTS):
        yield _read(tensor, first, min(_STRETCH_ELEMENTS, elements - first))


def _read(tensor: Entry, first_element: int, elements: int) -> Floats:
    stored = np.empty(elements, _STORED[tensor.dtype])
    tensor.read_into({first_element * stored.itemsize: stored.data.cast("B")})
    if tensor.dtype == "BF16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32, copy=False)
