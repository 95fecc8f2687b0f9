"""KV pages as kernels see them. A head's part of a page is a run of 16 keys, and then a run of their values."""

from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import KVPages
from greenroom.kernels.operations.kv_codes import BLOCK_DIMS, rotation_dims, vector_bytes
from greenroom.kernels.triton.recorder import Recorder
from greenroom.messages.model import PAGE_TOKENS, KVCoding


class Pages(NamedTuple):
    data: Tensor  # Offsets into it need 64 bits.
    stride: int
    tables: Tensor


def pages_of(recorder: Recorder, cache: KVPages, queries: Tensor, *, stores: bool) -> Pages:
    data, group, head_dim, kind, window, coding = cache
    data = as_words(data, coding)
    pages, heads, elements = data.shape
    require(data.device.type == recorder.device.type and data[0].is_contiguous(), "a page is contiguous, on the device")
    require(head_dim % 2 == 0 and elements == 2 * run_elements(head_dim, coding), "a page must fit an even head")
    require(queries.shape[-1] % (heads * head_dim) == 0, "each KV head needs the same number of query heads")
    recorder.limits.use_group(group, pages, kind, window, stores=stores)
    return Pages(data, data.stride(0), recorder.inputs.pages(group))


def held_as(cache: KVPages) -> dict[str, str | int | None]:
    """The constants that kernels need to read and write the pages."""
    dims, coding = cache.head_dim, cache.coding
    return {"CODING": coding, "RUN": run_elements(dims, coding), "SPAN": rotation_dims(dims) if coding else None}


def as_words(data: Tensor, coding: KVCoding | None) -> Tensor:
    """Kernels read codes four bytes at a time."""
    require((data.dtype == torch.uint8) == bool(coding), "a page is bytes if it holds codes, and not otherwise")
    return data.view(torch.int32) if coding else data


def run_elements(dims: int, coding: KVCoding | None) -> int:
    """How far the next run is from the start of one, in `as_words`."""
    require(not coding or dims % BLOCK_DIMS == 0, f"a coded vector needs a multiple of {BLOCK_DIMS} dimensions")
    return PAGE_TOKENS * vector_bytes(coding, dims) // 4 if coding else PAGE_TOKENS * dims
