import random
import stat
import time

import pytest
from msgspec.structs import replace

from greenroom.actors.kv_manager.disk.shelves import cost_bytes
from tests.disks import PAGE_BYTES, PLAN, hits, open_store, page_files, path_of, write

A, B, C = (path_of(prompt, 4) for prompt in "abc")


def test_pages_outlast_their_store_and_are_written_once(tmp_path):
    assert write(open_store(tmp_path), A[:3]) == 3
    store = open_store(tmp_path)
    assert hits(store, A) == "xxx."
    assert [store.has(entry.key) for entry in A] == [True, True, True, False]
    assert (write(store, A), store.size_bytes, store.faults) == (1, 4 * cost_bytes(PAGE_BYTES), 0)


@pytest.mark.parametrize(
    "other",
    [
        replace(PLAN, fingerprint="other"),
        replace(PLAN, software_digest="other"),
        replace(PLAN, model=replace(PLAN.model, weights_digest="other")),
        replace(PLAN, model=replace(PLAN.model, draft=PLAN.model)),
    ],
)
def test_models_share_a_folder_and_its_limit_but_no_page(tmp_path, other):
    ours, theirs = open_store(tmp_path, 6), open_store(tmp_path, 6, other)
    write(ours, A)
    assert hits(theirs, A) == "...."
    write(theirs, A)
    assert (hits(ours, A), hits(theirs, A)) == ("xx..", "xxxx")


def test_sizes_that_shape_no_bit_share_pages(tmp_path):
    write(open_store(tmp_path), A)
    assert hits(open_store(tmp_path, plan=replace(PLAN, kv_pages=999, threads=7, served_name="new")), A) == "xxxx"


def test_the_least_recently_used_tail_goes_first(tmp_path):
    store = open_store(tmp_path, 9)
    write(store, A)
    write(store, B)
    store.touch(A[-1:])
    write(store, C)
    assert [hits(store, path) for path in (A, B, C)] == ["xxxx", "x...", "xxxx"]


def test_of_a_prefix_larger_than_the_limit_only_the_head_is_written(tmp_path):
    store = open_store(tmp_path, 2)
    assert write(store, A[::-1]) == 2
    assert hits(store, A) == "xx.."


def test_a_lower_limit_holds_from_the_first_change(tmp_path):
    write(open_store(tmp_path), A)
    open_store(tmp_path, 1).touch([])
    assert hits(open_store(tmp_path), A) == "x..."


def test_a_kept_prefix_outlasts_newer_ones_until_its_time_is_up(tmp_path, monkeypatch):
    store = open_store(tmp_path, 6)
    write(store, [*A[:2], A[2]._replace(keep_s=3600), A[3]])
    write(store, B)
    write(store, C)
    assert [hits(store, path) for path in (A, B, C)] == ["xxx.", "....", "xxx."]
    later_ns = time.time_ns() + 3601 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later_ns)
    write(store, B)
    assert [hits(store, path) for path in (A, B, C)] == ["xx..", "xxxx", "...."]


def test_once_half_of_the_folder_is_kept_no_more_is(tmp_path):
    store = open_store(tmp_path, 8)
    write(store, path_of("a", 4, keep_s=float("inf")))
    write(store, path_of("b", 4, keep_s=3600))
    write(store, C)
    assert [hits(store, path) for path in (A, B, C)] == ["xxxx", "....", "xxxx"]


def test_a_discarded_page_takes_those_after_it_along(tmp_path):
    store = open_store(tmp_path)
    write(store, A + B)
    store.discard([A[1].key, C[0].key])
    assert (hits(store, A), hits(store, B), store.size_bytes) == ("x...", "xxxx", 5 * cost_bytes(PAGE_BYTES))


@pytest.mark.parametrize("seed", range(3))
def test_under_any_use_the_limit_holds_and_no_tail_outlives_its_head(tmp_path, seed):
    draw, paths = random.Random(seed), [path_of(prompt, 6) for prompt in "abcd"]
    stores = [open_store(tmp_path, 10) for _ in range(2)]
    for _ in range(25):
        store, path, stop = draw.choice(stores), draw.choice(paths), draw.randint(1, 6)
        first = min(hits(store, path).count("x"), stop - 1)  # A sequence goes on from what is cached.
        batch = [entry._replace(keep_s=draw.choice([0, 0, 0, 60])) for entry in path[first:stop]]
        draw.shuffle(batch)
        store.touch(batch) if draw.random() < 0.3 else write(store, batch)
        assert not any(".x" in hits(store, path) for path in paths)
        assert len(page_files(tmp_path)) == store.size_bytes / cost_bytes(PAGE_BYTES) <= 10


def test_it_is_private_and_deletes_only_its_own_files(tmp_path):
    store = open_store(tmp_path, 4)
    write(store, A)
    [home] = tmp_path.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    page = page_files(tmp_path)[0]
    newer = tmp_path / "greenroom-kv-v2" / page.relative_to(home)
    newer.parent.mkdir(parents=True)
    strangers = [tmp_path / page.name, home / "notes.txt", page.with_name("backup.kv"), page.with_suffix(".1"), newer]
    for path in strangers:
        path.write_text("not ours")
    (home / "ledger.sqlite").unlink()
    open_store(tmp_path, 0).touch([])
    assert hits(store, A) == "...."
    assert all(path.read_text() == "not ours" for path in strangers)
