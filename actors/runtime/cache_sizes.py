"""How the cache's memory is divided between pages and slots of recurrent state."""

from bisect import bisect_right

from greenroom.messages.model import PAGE_TOKENS, SLOTS_PER_SEAT, ModelInfo, Pool, pages_for

# Beyond the slots that seats need, for the checkpoints of prompts and answers that may come again.
_CACHED_PER_SEAT = 1
_CACHED_SLOTS = 64


def context_pages(model: ModelInfo, context_tokens: int) -> int:
    """The most pages that a sequence of this length can't do without."""
    paged = (group for group in model.cache_groups if group.pool is Pool.PAGES)
    return sum(group.most_pages(context_tokens, model.whole_tokens) for group in paged)


def least_bytes(model: ModelInfo, context_tokens: int) -> int:
    """Room for one sequence of the whole context, so that no answer depends on how much memory was free."""
    return model.cache_bytes(context_pages(model, context_tokens), SLOTS_PER_SEAT)


def longest_context(model: ModelInfo, cache_bytes: int) -> int:
    """As --max-model-len counts it."""
    contexts = range(model.source_tokens + PAGE_TOKENS, model.context_tokens + 1, PAGE_TOKENS)
    return bisect_right(contexts, cache_bytes, key=lambda tokens: least_bytes(model, tokens)) * PAGE_TOKENS


def describe(model: ModelInfo, context_tokens: int, pages: int, slots: int) -> str:
    """The tokens are those of sequences that fill the context, so they include what a window has passed."""
    needed = context_pages(model, context_tokens)
    if model.source_tokens:
        return f"{pages // needed:,} windows of audio with their text"
    tokens = [f"{pages * pages_for(context_tokens) // needed * PAGE_TOKENS:,} tokens"] if needed else []
    return " and ".join([*tokens, f"the recurrent state of {slots // SLOTS_PER_SEAT:,} sequences"] if slots else tokens)


def usual_bytes(model: ModelInfo, context_tokens: int, seats: int, spare_bytes: int) -> int:
    """Half of what is spare, if that is of use. Where one context takes more, half of the rest goes to slots."""
    least = least_bytes(model, context_tokens)
    with_slots = least + min(max(0, spare_bytes - least) // 2, seats * SLOTS_PER_SEAT * model.slot_bytes)
    return max(with_slots, min(spare_bytes // 2, _useful_bytes(model, context_tokens, seats)))


def _useful_bytes(model: ModelInfo, context_tokens: int, seats: int) -> int:
    """Room for a whole context on every seat. What a window has passed is still of use to the prefix cache."""
    groups = sum(group.pool is Pool.PAGES and not group.start for group in model.cache_groups)
    return model.cache_bytes(seats * groups * pages_for(context_tokens), _useful_slots(seats))


def divide(model: ModelInfo, context_tokens: int, seats: int, cache_bytes: int) -> tuple[int, int]:
    """Pages and slots, out of at least `least_bytes`. Beside pages, slots get up to half."""
    if not model.slot_bytes:
        return cache_bytes // model.page_bytes, 0
    if not model.page_bytes:
        return 0, cache_bytes // model.slot_bytes
    share_bytes = min(cache_bytes // 2, cache_bytes - context_pages(model, context_tokens) * model.page_bytes)
    if cache_bytes >= _useful_bytes(model, context_tokens, seats):
        share_bytes = cache_bytes
    slots = max(SLOTS_PER_SEAT, min(share_bytes // model.slot_bytes, _useful_slots(seats)))
    return (cache_bytes - slots * model.slot_bytes) // model.page_bytes, slots


def _useful_slots(seats: int) -> int:
    return seats * (SLOTS_PER_SEAT + _CACHED_PER_SEAT) + _CACHED_SLOTS
