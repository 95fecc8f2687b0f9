"""What the actors know about the model, none of which needs torch."""

from typing import Literal

from greenroom.messages.base import Value

PAGE_TOKENS = 16
NO_PAGE = -1  # In a page table, where no query will look again.

Precision = Literal["bfloat16", "float32"]
Quantization = Literal["int8", "int4"]
AttentionKind = Literal["full", "sliding", "chunked"]
CacheKind = AttentionKind | Literal["latent", "recurrent"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_visible(kind: CacheKind, window: int, position: int) -> int:
    """The earliest position that a token attends to."""
    if kind == "sliding":
        return max(0, position + 1 - window)
    return position - position % window if kind == "chunked" else 0


class CacheGroup(Value, frozen=True):
    """Layers that keep their history in the same way. A sequence has one table for each group.

    A table lists pages from position 0. The recurrent group's is two slots: that which a chunk reads its state from,
    and that which it leaves its state in.
    """

    kind: CacheKind
    layers: tuple[int, ...]
    window: int = 0  # In tokens, for the sliding and chunked kinds.

    def first_page(self, position: int) -> int:
        """The earliest page that a query at this position reads. No later query reads an earlier one."""
        return first_visible(self.kind, self.window, position) // PAGE_TOKENS


class ModelInfo(Value, frozen=True):
    """A checkpoint as this machine will run it."""

    architecture: str
    dtype: Precision
    vocab_size: int
    context_tokens: int
    cache_groups: tuple[CacheGroup, ...]  # The recurrent one, if there is one, is last.
    weight_bytes: int
    page_bytes: int  # 0 for a model with no attention.
    kernel_path: str  # Such as "avx2".
    kernel_build: str  # Changes whenever the arithmetic or the packed layout may have.
    weights_digest: str
    quantization: Quantization | None = None
    slot_bytes: int = 0  # One sequence's recurrent state.
    short_rope_tokens: int | None = None  # A request that may compute more tokens than this is in RoPE regime 1.

    def cache_bytes(self, pages: int, slots: int) -> int:
        return pages * self.page_bytes + slots * self.slot_bytes
