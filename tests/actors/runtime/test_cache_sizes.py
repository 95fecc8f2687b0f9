import pytest
from msgspec.structs import replace

from greenroom.actors.runtime import cache_sizes
from tests.toys import toy_plan

CONTEXT_TOKENS = 1600


def model_of(kinds):
    """A page is one byte, and a slot ten."""
    sizes = {"page_bytes": int(kinds != "recurrent"), "slot_bytes": 10 * ("recurrent" in kinds)}
    return replace(toy_plan(kinds=kinds, context_tokens=CONTEXT_TOKENS).model, **sizes)


@pytest.mark.parametrize(
    ("kinds", "least_bytes"),
    [
        ("full latent", 200),
        ("sliding:160", 12),
        ("sliding:9999", 100),
        ("full chunked:160 chunked:160", 124),
        ("recurrent", 30),
        ("full recurrent", 130),
    ],
)
def test_one_context_needs_what_each_kind_holds_at_once(kinds, least_bytes):
    model = model_of(kinds)
    assert cache_sizes.least_bytes(model, CONTEXT_TOKENS) == least_bytes
    assert cache_sizes.longest_context(model, least_bytes) == CONTEXT_TOKENS
    assert cache_sizes.longest_context(model, least_bytes - 1) < CONTEXT_TOKENS


@pytest.mark.parametrize(
    ("kinds", "cache_bytes", "pages", "slots"),
    [
        ("full", 1000, 1000, 0),
        ("recurrent", 1000, 0, 100),
        ("full recurrent", 130, 100, 3),
        ("full recurrent", 180, 100, 8),
        ("full recurrent", 1000, 500, 50),
        ("full recurrent", 9000, 8040, 96),
    ],
)
def test_slots_get_up_to_half_but_leave_a_context_and_are_no_more_than_is_of_use(kinds, cache_bytes, pages, slots):
    assert cache_sizes.divide(model_of(kinds), CONTEXT_TOKENS, 8, cache_bytes) == (pages, slots)


@pytest.mark.parametrize(("spare_bytes", "slots"), [(130, 3), (200, 6), (260, 9), (1000, 25)])
def test_a_long_context_leaves_room_for_more_than_one_sequence_by_default(spare_bytes, slots):
    model = model_of("full recurrent")
    cache_bytes = cache_sizes.usual_bytes(model, CONTEXT_TOKENS, 8, spare_bytes)
    assert cache_bytes <= spare_bytes
    assert cache_sizes.divide(model, CONTEXT_TOKENS, 8, cache_bytes)[1] >= slots
