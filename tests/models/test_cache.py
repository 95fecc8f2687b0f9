from collections import Counter

import pytest
import torch

from greenroom.messages.model import PAGE_TOKENS, CacheGroup
from greenroom.models.cache import Cache
from greenroom.models.errors import ModelError

# For each kind: layers, KV heads and head size. Then the groups that it should get.
SHAPES = {
    "one kind": ({"full": (32, 8, 128)}, {"full": 1}),
    "only windows": ({"sliding": (32, 8, 128)}, {"sliding": 1}),
    "every other layer": ({"full": (21, 8, 256), "sliding": (21, 8, 256)}, {"full": 1, "sliding": 1}),
    "three to one": ({"full": (12, 8, 128), "chunked": (36, 8, 128)}, {"full": 1, "chunked": 3}),
    "no common factor": ({"full": (5, 4, 256), "sliding": (29, 4, 256)}, {"full": 1, "sliding": 6}),
    "wider heads": ({"full": (3, 1, 512), "sliding": (12, 1, 256)}, {"full": 1, "sliding": 2}),
    "fewer, wider heads": ({"full": (10, 4, 512), "sliding": (50, 16, 256)}, {"full": 1, "sliding": 10}),
    "more full than not": ({"full": (21, 4, 128), "sliding": (7, 4, 128)}, {"full": 3, "sliding": 1}),
}


def cache_with(kinds):
    cache = Cache(torch.bfloat16)
    for kind, (layers, kv_heads, head_dim) in kinds.items():
        for _ in range(layers):
            cache.keys_and_values(len(cache.rooms), kv_heads, head_dim, kind, window=64)
    return cache


@pytest.mark.parametrize(("kinds", "groups"), SHAPES.values(), ids=SHAPES)
def test_a_few_groups_each_nearly_fill_a_page(kinds, groups):
    cache = cache_with(kinds)
    found = Counter(group.kind for group in cache.describe())
    assert found.keys() == groups.keys() and found.total() <= sum(groups.values())
    for kind, (layers, kv_heads, head_dim) in kinds.items():
        assert 0.85 <= layers * kv_heads * head_dim * 4 * PAGE_TOKENS / (found[kind] * cache.page_bytes) <= 1


def test_a_lone_layer_of_one_kind_does_not_make_dozens_of_groups():
    assert len(cache_with({"full": (1, 8, 128), "sliding": (79, 8, 128)}).describe()) <= 16


def test_no_two_layers_overlap_in_a_page_or_a_slot():
    cache = Cache(torch.bfloat16)
    rooms = [cache.state(0, 37), cache.state(0, 5), cache.latents(1, 5, 2), cache.latents(2, 5, 2), cache.state(3, 100)]
    rooms += [cache.keys_and_values(layer, 1 + layer % 2, 6, "sliding", 20) for layer in range(4, 9)]
    groups = cache.describe()
    assert groups[-1] == CacheGroup("recurrent", (0, 3))
    cache.slots = 3
    cache.memory = torch.zeros(len(groups) * cache.page_bytes + 3 * cache.slot_bytes, dtype=torch.uint8)
    owned = [room.data if room.kind == "recurrent" else room.data[room.group] for room in rooms]
    for number, data in enumerate(owned):
        data.fill_(number + 1)
    assert [data.unique().tolist() for data in owned] == [[number + 1] for number in range(len(rooms))]
    assert (rooms[0].data.shape, rooms[0].data.dtype) == ((3, 37), torch.float32)
    assert rooms[-2].pages.data.shape == (len(groups), 2, 2 * PAGE_TOKENS * 6)


def test_a_model_may_have_no_pages():
    cache = Cache(torch.bfloat16)
    state = cache.state(0, 16)
    cache.memory, cache.slots = torch.zeros(2 * cache.slot_bytes, dtype=torch.uint8), 2
    assert (cache.page_bytes, state.group, state.data.shape) == (0, 0, (2, 16))


def test_an_empty_window_is_refused():
    with pytest.raises(ModelError, match="layer 3 has sliding attention with a window of 0"):
        Cache(torch.float32).keys_and_values(3, 1, 8, "sliding", 0)
