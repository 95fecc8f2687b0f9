"""Pages that leave the device and come back, with the whole cast."""

import pytest

from greenroom.messages.cast import Actor
from tests import toys
from tests.simulation.calm import Calm
from tests.simulation.storm import KINDS


def cached_tokens(calm, ids):
    client = calm.ask(ids, max_tokens=2)
    calm.finish()
    return client.deltas[0].cached_tokens


def flood(calm):
    for _ in range(8):
        cached_tokens(calm, calm.prompt(70))


@pytest.mark.parametrize("tiers", ["", "host", "disk"])
@pytest.mark.parametrize("kinds", sorted(set(KINDS)))
def test_every_kind_of_cache_comes_back_after_a_flood(kinds, tiers):
    calm = Calm(kinds=kinds, pages=16 * len(kinds.split()), seats=1, cached_slots=2, tiers=tiers, frames=400)
    ids = calm.prompt(70)
    assert cached_tokens(calm, ids) == 0
    flood(calm)
    assert cached_tokens(calm, ids) == (64 if tiers else 0)


def test_the_host_keeps_no_more_than_its_frames_and_the_disk_has_the_rest():
    for tiers, expected in ("host", 0), ("host disk", 64):
        calm = Calm(pages=16, tiers=tiers, frames=16)
        cached_tokens(calm, ids := calm.prompt(70))
        flood(calm)
        assert (len(calm.world.cellar.frames), cached_tokens(calm, ids)) == (16, expected)


@pytest.mark.parametrize("lost_page", range(4))
def test_a_new_server_starts_from_the_pages_before_a_missing_one_and_writes_that_again(lost_page):
    old, new = Calm(tiers="disk"), Calm(tiers="disk")
    cached_tokens(old, ids := old.prompt(70))
    whole = old.world.cellar.disk
    new.world.cellar.disk = {key: page for index, (key, page) in enumerate(whole.items()) if index != lost_page}
    assert cached_tokens(new, ids) == 16 * lost_page
    assert new.world.cellar.disk == whole


def test_a_running_stream_goes_on_while_another_waits_for_its_pages():
    old, new = Calm(tiers="disk"), Calm(tiers="disk")
    cached_tokens(old, ids := old.prompt(70))
    new.world.cellar.disk = old.world.cellar.disk
    bystander = new.ask(new.prompt(3), max_tokens=60)
    new.run_until(lambda: bystander.deltas)
    held_back, deliver = [], new.world.cellar.deliver
    new.world.cellar.deliver = lambda *order: held_back.append(order)
    returning = new.ask(ids, max_tokens=1)
    new.run_until(lambda: bystander.outcome)
    assert held_back and not returning.deltas
    new.world.cellar.deliver = deliver
    for order in held_back:
        deliver(*order)
    new.finish()
    assert returning.deltas[0].cached_tokens == 64


def test_what_a_failed_request_computed_leaves_every_tier():
    calm = Calm(tiers="host disk", frames=64, step_tokens=16)
    client = calm.ask((*calm.prompt(66), toys.GIVES_NAN), max_tokens=1)
    calm.finish()
    assert client.outcome == "internal" and calm.world.cellar.frames
    assert not calm.world.cellar.disk
    assert not calm.world.player(Actor.KV_MANAGER).core.state.tiers.depot.hosts[0].frames
