"""What the actors know about the model, none of which needs torch."""

from enum import IntEnum
from typing import Literal

from msgspec.structs import asdict, replace

from greenroom.messages.base import Value
from greenroom.messages.media import Senses
from greenroom.messages.pooling import Pooler

PAGE_TOKENS = 16
NO_PAGE = -1  # In a page table, where no query will look again.
SLOTS_PER_SEAT = 3  # A sequence's last checkpoint, and a slot for each step in flight to write.

DeviceName = Literal["cpu", "cuda"]  # As in torch, "cuda" is ROCm too.
Precision = Literal["bfloat16", "float16", "float32"]
Quantization = Literal["lossless", "int8", "int4"]
KVCoding = Literal["fp8", "int8", "nvfp4"]
Task = Literal["generate", "embed", "classify", "transcribe"]
AttentionKind = Literal["full", "sliding", "chunked", "cross"]
CacheKind = AttentionKind | Literal["latent", "recurrent"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_visible(kind: CacheKind, window: int, position: int) -> int:
    """The earliest position that a token attends to. Of the cross kind, each sees its whole window, from 0."""
    if kind == "sliding":
        return max(0, position + 1 - window)
    return position - position % window if kind == "chunked" else 0


class Pool(IntEnum):
    """The two parts of the cache's memory. Each is numbered from 0."""

    PAGES = 0
    SLOTS = 1


class CacheGroup(Value, frozen=True):
    """Layers that keep their history in the same way. A sequence has one table for each group.

    Between actors, a table has an entry for each page of tokens from position 0. The recurrent group's is the slot
    with the state at the end of that page, or as far as it is computed. A chunk gets only two of them: the slot that
    it reads its state from, and the slot that it leaves its state in.

    With cross attention, a sequence opens with tokens that stand for what it attends to. The cross groups have pages
    only for those, and as many other groups only for the rest.
    """

    kind: CacheKind
    layers: tuple[int, ...]
    window: int = 0  # In tokens, for the sliding, chunked and cross kinds.
    start: int = 0  # The first position that it keeps, at a page's start.

    @property
    def pool(self) -> Pool:
        return Pool.SLOTS if self.kind == "recurrent" else Pool.PAGES

    def first_page(self, position: int) -> int:
        """The earliest page that a query at this position reads. No later query reads an earlier one."""
        if self.kind == "recurrent":
            return max(0, position - 1) // PAGE_TOKENS
        return max(first_visible(self.kind, self.window, position), min(self.start, position)) // PAGE_TOKENS

    def first_kept(self, full_pages: int) -> int:
        """The earliest entry that a sequence with so many full pages holds, and that one needs to start there."""
        first = self.first_page(full_pages * PAGE_TOKENS)
        return first if self.start else first and min(first, full_pages - 1)

    def kept(self, full_pages: int) -> range:
        """All such entries."""
        return range(self.first_kept(full_pages), self.paged(full_pages).stop)

    def paged(self, entries: int) -> range:
        """Which of a table's first entries ever get a page."""
        return range(
            self.start // PAGE_TOKENS, min(entries, pages_for(self.window)) if self.kind == "cross" else entries
        )

    def most_pages(self, tokens: int, ahead_tokens: int = 0) -> int:
        """The most that a sequence of this length holds at once, with so many of its tokens in steps in flight."""
        if not self.window or self.kind == "cross":
            return len(self.paged(pages_for(tokens)))
        return min(pages_for(tokens), pages_for(self.window) + 1 + max(1, pages_for(ahead_tokens)))


class Portion(Value, frozen=True):
    """What one rank has of a model. The fields are those of a `ModelInfo`."""

    weight_bytes: int
    page_bytes: int
    slot_bytes: int
    weights_digest: str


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
    weights_digest: str  # Of the config and every byte of the weights. Empty until they are loaded.
    quantization: Quantization | None = None
    kv_coding: KVCoding | None = None  # Without one, keys and values have the dtype.
    slot_bytes: int = 0  # One sequence's recurrent state.
    short_rope_tokens: int | None = None  # A request that may compute more tokens than this is in RoPE regime 1.
    fallback: str | None = None  # The software that runs it, if it has no family.
    task: Task = "generate"
    whole_tokens: int = 0  # The longest span whose tokens all see each other.
    senses: Senses | None = None
    pooler: Pooler | None = None
    # A second model in the same weights and pages, which guesses tokens. The sizes of either are those of both.
    draft: "ModelInfo | None" = None
    shares: tuple[Portion, ...] = ()  # One for each rank, if its cast has peers. The sizes above are their sums.

    def of_rank(self, number: int) -> "ModelInfo":
        """As that rank found it. Only the first has the draft."""
        if not self.shares:
            return self
        return replace(self, **asdict(self.shares[number]), draft=None if number else self.draft, shares=())

    @property
    def whole_group(self) -> int | None:
        """The first that keeps every page of a sequence. A draft's keys and values are in its pages."""
        return next((index for index, group in enumerate(self.cache_groups) if group.kind in ("full", "latent")), None)

    @property
    def source_tokens(self) -> int:
        """How many of every prompt's first tokens stand for what cross attention reads. No user counts them."""
        return max((group.start for group in self.cache_groups), default=0)

    def cache_bytes(self, pages: int, slots: int) -> int:
        return pages * self.page_bytes + slots * self.slot_bytes
