"""KV pages as kernels see them. A head's part of a page is 16 keys, and then their 16 values."""

from typing import NamedTuple

from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.operations import KVPages
from greenroom.kernels.triton.recorder import Recorder
from greenroom.messages.model import PAGE_TOKENS


class Pages(NamedTuple):
    data: Tensor  # Offsets into it need 64 bits.
    stride: int
    tables: Tensor


def pages_of(recorder: Recorder, cache: KVPages, queries: Tensor) -> Pages:
    data, group, head_dim, kind, window, _ = cache
    pages, heads, elements = data.shape
    require(data.device.type == recorder.device.type and data[0].is_contiguous(), "a page is contiguous, on the device")
    require(head_dim % 2 == 0 and elements == 2 * PAGE_TOKENS * head_dim, "a page must fit an even head")
    require(queries.shape[-1] % (heads * head_dim) == 0, "each KV head needs the same number of query heads")
    recorder.limits.use_group(group, pages, kind, window)
    return Pages(data, data.stride(0), recorder.inputs.pages(group))
