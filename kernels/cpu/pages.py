"""The cache's pages as the native side takes them, checked."""

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu.packing import PRECISIONS, STORED_DTYPES
from greenroom.kernels.cpu.recorder import Recorder
from greenroom.kernels.operations import KVPages
from greenroom.kernels.operations.kv_codes import BLOCK_DIMS, vector_bytes
from greenroom.kernels.operations.latent import LatentPages
from greenroom.messages.model import KVCoding


def kv_pages(recorder: Recorder, cache: KVPages, *, stores: bool) -> _native.KVPages:
    data, group, head_dim, kind, window, coding = cache
    pages, heads, elements = data.shape
    require(head_dim % 2 == 0 and elements == 2 * _elements(coding, head_dim), "a page must fit an even head")
    recorder.limits.use_group(group, pages, kind, window, stores=stores)
    return _native.KVPages(
        *_memory(recorder, data, coding), group, heads, head_dim, _native.Reach[kind.upper()], window
    )


def latent_pages(recorder: Recorder, cache: LatentPages) -> _native.LatentPages:
    data, group, rank, rotary_dim, coding = cache
    require(rank > 0 and rotary_dim >= 2, "a token needs a latent and a rotary key")
    elements = _elements(coding, rank) + _elements(coding, rotary_dim)
    require(data.shape[1:] == (elements,), "a page must fit its latents and keys")
    recorder.limits.use_group(group, len(data), "latent")
    return _native.LatentPages(*_memory(recorder, data, coding), group, rank, rotary_dim)


def _elements(coding: KVCoding | None, dims: int) -> int:
    require(not coding or dims % BLOCK_DIMS == 0, f"a vector of codes is whole blocks of {BLOCK_DIMS} dimensions")
    return _native.PAGE_TOKENS * (vector_bytes(coding, dims) if coding else dims)


def _memory(
    recorder: Recorder, data: Tensor, coding: KVCoding | None
) -> tuple[int, _native.Precision, _native.KVCoding, int]:
    dtypes = (torch.uint8,) if coding else STORED_DTYPES
    require(
        data.dtype in dtypes and data[0].is_contiguous(), "a page is contiguous bfloat16, float32 or bytes of codes"
    )
    precision = _native.Precision[recorder.precision.upper()] if coding else PRECISIONS[data.dtype]
    return recorder.keep_alive(data), precision, _native.KVCoding[(coding or "none").upper()], data.stride(0)
