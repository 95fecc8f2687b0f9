"""Two real ferries over each transport, with a script in place of the lender's core."""

import asyncio
import os
from contextlib import asynccontextmanager, closing, contextmanager
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace

from greenroom.actors.kv_manager.ferry import Ferry, ferry, tcp
from greenroom.actors.runtime import cluster
from greenroom.actors.runtime.mover import Frames
from greenroom.kernels.memfd import create_memfd
from greenroom.messages.cast import Actor
from greenroom.messages.config import Options
from greenroom.messages.control import Setup
from greenroom.messages.handoff import Ask, Borrow, Fetch, Fetched, Lent, Returned
from greenroom.messages.model import Pool
from greenroom.messages.tiers import Tiering
from tests.fleets import Proxy
from tests.toys import toy_plan

KEYS = (b"first\0", b"second\0", b"third\0")
STATE = b"state\1"


@asynccontextmanager
async def end(role, transport, folder, **changes):
    plan = replace(toy_plan(kinds="full recurrent"), tiering=Tiering((8, 4), (2, 1), role=role), **changes)
    plan = replace(plan, model=replace(plan.model, page_bytes=300_001, slot_bytes=1_000_003))
    os.ftruncate(frames_fd := create_memfd("frames"), plan.frame_bytes)
    setup = Setup(Actor.KV_MANAGER, "", Options(kv_transport=transport), "", frames_fd=frames_fd, run_folder=folder)
    news = asyncio.Queue()
    made = Ferry(setup, plan, news.put_nowait)
    task = asyncio.create_task(made.run())
    try:
        yield SimpleNamespace(order=made.deliver, hear=news.get, frames=Frames(frames_fd, plan), task=task, ferry=made)
    finally:
        task.cancel()
        await asyncio.wait([task])
        os.close(frames_fd)


@pytest.fixture(params=ferry.TRANSPORTS)
def transport(request, monkeypatch):
    monkeypatch.setenv(cluster.KEY_VARIABLE, "k" * 32)
    return request.param


@pytest.fixture
def pair(transport, tmp_path_factory):
    @asynccontextmanager
    async def pair(**changes):
        folder = str(tmp_path_factory.mktemp("f"))
        async with (
            asyncio.timeout(120),
            end("prefill", transport, folder) as lender,
            end("decode", transport, folder, **changes) as borrower,
        ):
            for pool, frame in [(Pool.PAGES, 5), (Pool.PAGES, 2), (Pool.SLOTS, 3)]:
                lender.frames.view(pool, frame)[:] = os.urandom(lender.frames.view(pool, frame).nbytes)
            yield lender, borrower, (await lender.hear()).address

    return pair


async def lend(lender, *answer):
    borrow = await lender.hear()
    lender.order(Lent(borrow.ticket, *answer))
    assert await lender.hear() == Returned(borrow.ticket)
    return borrow.ask


async def test_pages_and_checkpoints_arrive_as_far_as_the_lender_has_them(pair, transport):
    async with pair() as (lender, borrower, address):
        assert address.startswith("tcp://127.0.0.1:") == (transport == "tcp")
        borrower.order(Fetch(1, address, Ask(KEYS, "request")))
        assert await lend(lender, KEYS[1:]) == Ask(KEYS, "request")
        assert await borrower.hear() == Fetched(1, KEYS[1:])
        borrower.order(Fetch(2, address, Ask(KEYS), (0, 7, 1)))
        await lend(lender, KEYS[:2], (5, 2))
        assert await borrower.hear() == Fetched(2, KEYS[:2])
        borrower.order(Fetch(3, address, Ask((STATE,)), (0,)))
        await lend(lender, (STATE,), (3,))
        assert await borrower.hear() == Fetched(3, (STATE,))
        for pool, here, there in (Pool.PAGES, 0, 5), (Pool.PAGES, 7, 2), (Pool.SLOTS, 0, 3):
            assert bytes(borrower.frames.view(pool, here)) == bytes(lender.frames.view(pool, there))


async def test_a_torn_page_is_a_miss_and_so_is_one_under_another_key(pair):
    async with pair() as (lender, borrower, address):
        borrower.order(Fetch(1, address, Ask(KEYS), (0, 1, 2)))
        await lend(lender, KEYS[1:], (5, 2))
        assert await borrower.hear() == Fetched(1, failed=True)
        checksums = lender.ferry._checksums

        def tear_the_second(keys, pages):
            found = checksums(keys, pages)
            pages[1][-1] ^= 1
            return found

        lender.ferry._checksums = tear_the_second
        borrower.order(Fetch(2, address, Ask(KEYS), (0, 1, 2)))
        await lend(lender, KEYS[:2], (5, 2))
        assert await borrower.hear() == Fetched(2, KEYS[:1], failed=True)


@pytest.mark.parametrize("field", ["fingerprint", "software_digest"])
async def test_a_replica_whose_pages_may_differ_gets_none(pair, field):
    async with pair(**{field: "another"}) as (_, borrower, address):
        borrower.order(Fetch(1, address, Ask(KEYS), (0, 1, 2)))
        assert await borrower.hear() == Fetched(1, failed=True)


async def test_a_lender_that_goes_in_mid_transfer_or_has_gone_is_not_waited_for(pair, monkeypatch):
    monkeypatch.setattr(ferry, "READ_PATIENCE_S", 1000)
    async with pair() as (lender, borrower, address):
        borrower.order(Fetch(1, address, Ask(KEYS), (0, 1, 2)))
        await lender.hear()
        lender.task.cancel()
        assert await borrower.hear() == Fetched(1, failed=True)
        borrower.order(Fetch(2, address, Ask(KEYS), (0, 1, 2)))
        assert await borrower.hear() == Fetched(2, failed=True)


async def test_both_ends_give_up_on_a_slow_answer_which_then_does_no_harm(pair, monkeypatch):
    waits = []

    @contextmanager
    def fail_after(seconds, fail_after=anyio.fail_after):
        with fail_after(seconds) as wait:
            waits.append(wait)
            yield wait

    monkeypatch.setattr(anyio, "fail_after", fail_after)
    async with pair() as (lender, borrower, address):
        borrower.order(Fetch(1, address, Ask(KEYS), (0, 1, 2)))
        late = await lender.hear()
        for wait in waits:
            wait.deadline -= ferry.READ_PATIENCE_S
        assert (await borrower.hear(), await lender.hear()) == (Fetched(1, failed=True), Returned(late.ticket))
        lender.order(Lent(late.ticket, KEYS[:2], (5, 2)))
        borrower.order(Fetch(2, address, Ask(KEYS), (0, 1, 2)))
        await lend(lender, KEYS[:1], (2,))
        assert await borrower.hear() == Fetched(2, KEYS[:1])
        assert not any(borrower.frames.view(Pool.PAGES, 1))


async def test_seeks_take_turns_and_a_read_waits_for_none_of_them(pair, monkeypatch):
    monkeypatch.setattr(ferry, "_MOST_SEEKS", 2)
    async with pair() as (lender, borrower, address):
        for ticket in range(20):
            borrower.order(Fetch(ticket, address, Ask(KEYS, str(ticket))))
        news = [await lender.hear(), await lender.hear()]
        borrower.order(Fetch(99, address, Ask(KEYS), (0, 1, 2)))
        assert await lend(lender, KEYS[:1], (5,)) == Ask(KEYS)
        assert await borrower.hear() == Fetched(99, KEYS[:1])
        for _ in range(2 * 20):
            if isinstance(borrow := news.pop() if news else await lender.hear(), Borrow):
                lender.order(Lent(borrow.ticket, KEYS))
        assert {await borrower.hear() for _ in range(20)} == {Fetched(ticket, KEYS) for ticket in range(20)}


async def test_a_key_of_no_cache_group_never_reaches_the_core(pair):
    async with pair() as (_, borrower, address):
        borrower.order(Fetch(1, address, Ask((b"first\7",), "request")))
        assert await borrower.hear() == Fetched(1, failed=True)


async def test_a_short_page_is_a_miss(pair):
    async with pair() as (lender, borrower, address):
        lender.ferry._frames.view = lambda *place: lender.frames.view(*place)[:-1]
        borrower.order(Fetch(1, address, Ask(KEYS), (0, 1, 2)))
        await lend(lender, KEYS[:1], (5,))
        assert await borrower.hear() == Fetched(1, failed=True)


@pytest.mark.parametrize("transport", ["tcp"], indirect=True)
async def test_a_link_that_is_cut_in_mid_page_is_given_up_on_and_showed_nothing(pair, monkeypatch):
    monkeypatch.setattr(ferry, "READ_PATIENCE_S", 1000)
    monkeypatch.setattr(tcp, "_SILENCE_MS", 2000)
    async with pair() as (lender, borrower, address):
        with closing(Proxy(int(address.rpartition(":")[2]))) as proxy:
            proxy.cut_after(400_000)
            borrower.order(Fetch(1, proxy.address, Ask(KEYS), (0, 1, 2)))
            await lend(lender, KEYS[:2], (5, 2))
            assert await borrower.hear() == Fetched(1, failed=True)
            assert proxy.is_cut and KEYS[1] not in proxy.passed
            assert bytes(lender.frames.view(Pool.PAGES, 5)[:16]) not in proxy.passed
