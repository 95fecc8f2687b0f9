"""Requests that race with a load or an unloading, in orders that real processes seldom give."""

import asyncio
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from greenroom.actors.runtime.store import Store
from greenroom.gateway.admission import Admission
from greenroom.gateway.directory import Directory
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.status import StatusRoutes
from greenroom.gateway.pooling.bodies import Rerank
from greenroom.messages.cast import STARTING
from greenroom.messages.config import Options
from greenroom.messages.control import Bill, Listing


class Hall:
    """A reception for two lazy models, with the test as its supervisor."""

    def __init__(self, folder, **options):
        self.listings = {name: Listing(name, unloads=True) for name in "ab"}
        self.demands = []
        directory, options = Directory(Bill(tuple(self.listings.values())), Store(folder)), Options(**options)
        self.reception = Reception(
            directory, Admission(options, 0), options, lambda news: self.demands.append(news.models)
        )
        self.tasks = []

    async def bill(self, name, **changes):
        self.listings[name] = replace(self.listings[name], **changes)
        self.reception.update(Bill(tuple(self.listings.values())))
        await settle()

    async def load(self, name, task="generate"):
        desk = Mock(**{"plan.served_name": name, "dismissed": asyncio.Event()})
        desk.staffed = asyncio.create_task(self.reception.staff(desk, desk.dismissed))
        await settle()
        await self.bill(name, status="loaded", task=task)
        return desk

    async def ask(self, name, until=None):
        async def visit():
            async with self.reception.desk(name, "generate") as desk:
                await (until.wait() if until else asyncio.sleep(0))
                return desk

        self.tasks.append(asyncio.create_task(visit()))
        await settle()
        return self.tasks[-1]


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def refusal(request):
    with pytest.raises(ApiError) as raised:
        await request
    return raised.value.status, raised.value.message


async def test_a_request_that_got_in_before_an_unloading_finishes_and_one_after_waits_for_the_next_load(tmp_path):
    hall, finish = Hall(tmp_path), asyncio.Event()
    old = await hall.load("a")
    early = await hall.ask("a", until=finish)
    old.dismissed.set()
    await settle()
    late = await hall.ask("a")
    assert not (old.staffed.done() or late.done())
    finish.set()
    await old.staffed
    assert hall.demands == [("a",)]
    new = await hall.load("a")
    assert (await early, await late, hall.demands) == (old, new, [("a",), ()])


async def test_a_request_with_no_model_goes_on_to_the_next_if_the_first_turns_out_to_do_another_task(tmp_path):
    hall = Hall(tmp_path)
    unnamed, named = await hall.ask(""), await hall.ask("a")
    await hall.load("a", "embed")
    assert hall.demands[-1] == ("b",)
    assert await refusal(named) == (
        400,
        "The model `a` can't serve this route. It makes embeddings: use /v1/embeddings, /v1/rerank or /score.",
    )
    assert await hall.load("b") is await unnamed


def test_pairs_with_no_model_go_to_a_reranker_and_else_to_an_embedder(tmp_path):
    moods, vectors = Listing("moods", task="classify"), Listing("vectors", task="embed")
    reranker, lazy = Listing("reranker", task="classify", reranks=True), Listing("lazy")
    for listings, chosen in (
        ((moods, vectors, reranker), reranker),
        ((moods, vectors, lazy), lazy),
        ((moods, replace(lazy, status="failed"), vectors), vectors),
    ):
        directory = Directory(Bill(listings), Store(tmp_path))
        assert (directory.find("", Rerank.tasks), directory.find("", ("classify",))) == (chosen, moods)


async def test_those_who_wait_hear_why_a_load_failed(tmp_path):
    hall = Hall(tmp_path)
    request = await hall.ask("b")
    await hall.bill("b", status="failed", problem="Loading failed: no.")
    assert await refusal(request) == (503, "The model `b` is unavailable. Loading failed: no.")


async def test_the_open_requests_of_a_cast_that_has_broken_down_are_ended(tmp_path):
    hall, finish = Hall(tmp_path), asyncio.Event()
    a, b = await hall.load("a"), await hall.load("b")
    requests = [await hall.ask(name, until=finish) for name in "ab"]
    a.staffed.cancel()
    await hall.bill("a", status="failed", problem="No.")
    a.exchange.cut_short.assert_called_once_with("The model `a` is unavailable. No.")
    b.exchange.cut_short.assert_not_called()
    finish.set()
    await asyncio.gather(*requests)


async def test_a_server_is_not_healthy_while_any_model_is_starting_with_it(tmp_path):
    hall = Hall(tmp_path)
    health = StatusRoutes(hall.reception, {}, []).routes()[0].handler
    await hall.bill("b", status="loading", problem=STARTING)
    assert await refusal(health(Mock())) == (503, STARTING)
    await hall.bill("b", status="failed", problem="No.")
    assert (await health(Mock())).body == b'{"status":"degraded"}'


@pytest.mark.parametrize(("option", "status"), [("load_timeout", 503), ("request_timeout", 504)])
async def test_the_wait_has_a_bound_after_which_the_model_is_no_longer_wanted(tmp_path, option, status):
    hall = Hall(tmp_path, **{option: 0.01})
    assert (await refusal(await hall.ask("a")))[0] == status
    assert hall.demands == [("a",), ()]


async def test_a_shutdown_lets_those_who_wait_go_on_until_its_grace_is_over(tmp_path):
    hall = Hall(tmp_path)
    served, cut = await hall.ask("a"), await hall.ask("b")
    hall.reception.refusal = "Closing."
    assert await refusal(await hall.ask("a")) == (503, "Closing.")
    assert await hall.load("a") is await served
    hall.reception.cut_short("Closed.")
    assert await refusal(cut) == (503, "Closed.")
