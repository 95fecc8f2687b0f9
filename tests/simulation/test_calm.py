"""What the engine promises about the work that it does, counted in a cast with no random faults."""

import pytest

from greenroom.messages.cast import Actor
from tests.simulation.calm import Calm


def test_requests_that_arrive_together_compute_their_prefix_once():
    cast = Calm(pages=256, context_tokens=512)
    prefix = cast.prompt(320)
    clients = [cast.ask(prefix + cast.prompt(10), max_tokens=1) for _ in range(8)]
    assert cast.finish() == 320 + 8 * 10
    assert sorted(client.deltas[0].cached_tokens for client in clients) == [0] + [320] * 7


@pytest.mark.parametrize("actor", sorted(set(Actor) - {Actor.GATEWAY}))
@pytest.mark.parametrize("seed", range(5))
def test_the_kv_survives_the_kill_of_any_one_actor(actor, seed):
    cast = Calm(seed, pages=128, context_tokens=512)
    clients = [cast.ask(cast.prompt(200), max_tokens=40) for _ in range(3)]
    cast.run_until(lambda: all(client.deltas for client in clients))
    cast.world.kill(cast.world.player(actor))
    # Each may lose the page that it was filling, and the steps in flight.
    assert cast.finish() <= 3 * (240 + 16 + 8)
    assert {client.outcome for client in clients} == {"finished"}


@pytest.mark.thorough(but=["0"])
@pytest.mark.parametrize("seed", range(3))
def test_under_overload_less_than_a_tenth_of_the_work_is_recomputation(seed):
    cast = Calm(seed, pages=64, context_tokens=1024, seats=32)
    rng, lengths = cast.world.rng, []
    for _ in range(40):  # Answers of any length, none of which the scheduler can know.
        client = cast.ask(cast.prompt(rng.randint(20, 120)), max_tokens=900, stop=("de", "fg", "hi", "jk"))
        lengths.append(len(client.request.prompt.ids) + len(client.expected[0]))
    assert sum(lengths) > 8 * 64 * 16, "this is no overload"
    assert cast.finish() < 1.1 * sum(lengths)


def test_queued_requests_whose_clients_hang_up_never_run():
    cast = Calm(seats=1)
    busy = cast.ask(cast.prompt(10), max_tokens=100)
    queued = [cast.ask(cast.prompt(50), max_tokens=50) for _ in range(10)]
    cast.run_until(lambda: len(busy.deltas) == 20)
    for client in queued:
        cast.clients.hang_up(client)
    assert cast.finish() == 10 + 99


@pytest.mark.parametrize("done_tokens", [64, 420])
def test_work_stops_within_a_few_steps_of_a_hang_up(done_tokens):
    cast = Calm(context_tokens=1000)
    client = cast.ask(cast.prompt(400), max_tokens=500)
    cast.run_until(lambda: cast.world.model.computed_tokens >= done_tokens)
    steps = cast.scheduler.steps
    cast.clients.hang_up(client)
    cast.finish()
    assert cast.scheduler.steps - steps <= 5


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt():
    cast = Calm(pages=256, context_tokens=2048)
    stream = cast.ask(cast.prompt(3), max_tokens=300)
    cast.run_until(lambda: stream.deltas)
    long = cast.ask(cast.prompt(2000), max_tokens=1)
    cast.run_until(lambda: long.deltas)
    track = next(track for track in cast.scheduler.running if track.id == stream.request.id)
    assert track.planned - 2 == cast.scheduler.steps - track.first_step + 1 > 2000 / 32


def test_a_short_prompt_does_not_wait_for_a_long_one():
    cast = Calm(pages=256, context_tokens=2048)
    long, short = cast.ask(cast.prompt(2000), max_tokens=1), cast.ask(cast.prompt(20), max_tokens=1)
    cast.run_until(lambda: short.deltas)
    assert cast.world.model.computed_tokens < 400
    cast.finish()
    assert long.outcome == "finished"


def test_a_tenant_that_floods_the_queue_gets_no_more_than_another():
    cast = Calm(seats=2)
    flood = [cast.ask(cast.prompt(20), "greedy", max_tokens=20, priority=-5) for _ in range(40)]
    cast.run_until(lambda: flood[0].deltas)
    modest = [cast.ask(cast.prompt(20), "modest", max_tokens=20) for _ in range(8)]
    cast.run_until(lambda: all(client.outcome for client in modest))
    assert 7 <= sum(bool(client.outcome) for client in flood) <= 12


def test_an_urgent_prompt_overtakes_those_that_already_have_seats():
    cast = Calm(pages=256, context_tokens=512)
    usual = [cast.ask(cast.prompt(200), max_tokens=1) for _ in range(6)]
    urgent = cast.ask(cast.prompt(300), max_tokens=1, priority=-1)
    cast.run_until(lambda: urgent.outcome)
    assert sum(bool(client.outcome) for client in usual) <= len(usual) / 2  # Half of each step is the oldest's.
