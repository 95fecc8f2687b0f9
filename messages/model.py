"""What the actors know about the model, none of which needs torch."""

from typing import Literal

from greenroom.messages.base import Value

PAGE_TOKENS = 16

Precision = Literal["bfloat16", "float32"]
Quantization = Literal["int8", "int4"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class CacheGroup(Value, frozen=True):
    """Layers that keep their history in the same way. A sequence has one page table for each group."""

    kind: Literal["full"]
    layers: tuple[int, ...]


class ModelInfo(Value, frozen=True):
    """A checkpoint as this machine will run it."""

    architecture: str
    dtype: Precision
    vocab_size: int
    context_tokens: int
    cache_groups: tuple[CacheGroup, ...]
    weight_bytes: int
    page_bytes: int
    kernel_path: str  # Such as "avx2".
    kernel_build: str  # Changes whenever the arithmetic or the packed layout may have.
    weights_digest: str
    quantization: Quantization | None = None
