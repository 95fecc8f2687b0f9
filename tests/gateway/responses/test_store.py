import pytest

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.access import Access
from greenroom.gateway.responses.items import Message
from greenroom.gateway.responses.store import Record, Store
from greenroom.gateway.responses.unstored import MAX_UNSTORED_RESPONSES, Unstored
from greenroom.messages.config import Options

ME, YOU = b"me", b"you"


async def put(store, name, previous=None, *, owner=ME, size=1):
    before = previous and await store.conversation(owner, previous)
    history = before.inputs + before.outputs if before else []
    asked, said = Message("user", "?" * size, id=f"{name}?"), Message("assistant", name, id=f"{name}!")
    await store.put(owner, Record(name, previous, history, [asked], [said], {"id": name}))


async def kept(store, names, owner=ME):
    return "".join([name for name in names if await store.document(owner, name)])


@pytest.mark.parametrize("bound", [{"max_responses": 3}, {"max_bytes": 3900}])
async def test_the_oldest_responses_make_room(tmp_path, bound):
    store = Store(tmp_path / "store", **bound)
    for name in "abcde":
        await put(store, name, size=1000)
    assert await kept(store, "abcde") == "cde"
    with pytest.raises(ApiError, match="not found"):
        await store.items(ME, ["a!"])


async def test_a_conversation_that_goes_on_keeps_its_start(tmp_path):
    store = Store(tmp_path / "store", max_responses=4)
    for name, previous in [("a", None), ("x", None), ("b", "a"), ("y", None), ("c", "b"), ("d", "c")]:
        await put(store, name, previous)
    inputs, outputs = await store.conversation(ME, "d")
    assert ["".join(item.id for item in items) for items in (inputs, outputs)] == ["a?a!b?b!c?c!d?", "d!"]


async def test_a_chain_takes_room_in_proportion_to_its_length(tmp_path):
    store = Store(tmp_path / "store", max_bytes=50 * 1300)
    for number in range(50):
        await put(store, str(number), str(number - 1), size=1000)
    assert len((await store.conversation(ME, "49")).inputs) == 99


async def test_a_busy_key_does_not_push_out_a_quiet_ones_responses(tmp_path):
    store = Store(tmp_path / "store", max_responses=4)
    await put(store, "a")
    for name in "uvwxyz":
        await put(store, name, owner=YOU)
    assert (await kept(store, "a"), await kept(store, "uvwxyz", YOU)) == ("a", "xyz")


async def test_references_cannot_multiply_an_item_without_bound(tmp_path):
    store = Store(tmp_path / "store")
    await put(store, "a", size=1 << 20)
    with pytest.raises(ApiError, match="over the limit"):
        await store.items(ME, ["a?"] * 100_000)


async def test_a_store_that_cannot_be_written_says_so(tmp_path):
    with pytest.raises(ApiError, match="store of responses failed") as caught:
        await put(Store(tmp_path / "gone" / "store"), "a")
    assert caught.value.status == 503


def test_responses_belong_to_a_key_and_not_to_its_place_in_the_list():
    before, after = (Access(Options(model="", api_key=keys)) for keys in [("leaver", "stayer"), ("stayer",)])
    assert after.owner("key-1") == before.owner("key-2") != before.owner("key-1")


def test_a_busy_lane_does_not_push_out_a_quiet_ones_last_response():
    unstored, items = Unstored(), [Message("user", "Hi")]
    unstored.put("quiet", None, items)
    for number in range(2 * MAX_UNSTORED_RESPONSES):
        unstored.put(str(number), str(number - 1), items)
    assert (unstored.get("quiet"), unstored.get("0")) == (items, None)
