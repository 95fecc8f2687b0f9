"""How little each kind of cache holds and computes again. The clients check every token, as in a storm."""

import pytest

from greenroom.messages.cast import Actor
from greenroom.messages.model import Pool
from tests.simulation.calm import Calm

STATEFUL = ["recurrent", "full recurrent"]
KINDS = ["sliding:40", "full sliding:40", "latent chunked:48", *STATEFUL]


def cast_of(kinds, seed=0, **sizes):
    return Calm(seed, **{"kinds": kinds, "pages": 256, "context_tokens": 1024} | sizes)


def cost_of(cast, prompt, **settings):
    """How many tokens a request computes, alone, and its answer."""
    before = cast.world.model.computed_tokens
    client = cast.ask(prompt, **{"max_tokens": 1} | settings)
    cost = cast.finish() - before
    assert cost == len(prompt) - client.deltas[0].cached_tokens + len(client.deltas) - 1
    return cost, tuple(delta.token for delta in client.deltas)


@pytest.mark.parametrize("kinds", ["sliding:48", "chunked:48"])
@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(5, 475), (475, 5)])
def test_a_window_holds_no_more_pages_at_ten_times_its_length(kinds, prompt_tokens, max_tokens):
    cast, held = cast_of(kinds, step_tokens=16), []
    client = cast.ask(cast.prompt(prompt_tokens), max_tokens=max_tokens)
    cast.run_until(lambda: held.append(len(cast.scheduler.accounts[Pool.PAGES].users)) or client.outcome)
    assert 3 <= max(held) <= 3 + 3


def test_admission_counts_a_window_and_not_the_whole_length():
    cast = cast_of("sliding:32", pages=8 * 5)
    clients = [cast.ask(cast.prompt(5), max_tokens=200) for _ in range(8)]
    cast.run_until(lambda: any(client.outcome for client in clients))
    assert all(len(client.deltas) > 150 for client in clients)
    assert cast.finish() == 8 * 204


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("tokens", [96, 100])
def test_a_repeated_prompt_computes_its_last_page_only(kinds, tokens):
    cast = cast_of(kinds)
    prompt = cast.prompt(tokens)
    assert [cost_of(cast, prompt, max_tokens=80)[0] - 79 for _ in range(2)] == [tokens, tokens % 16 or 16]


@pytest.mark.parametrize("kinds", KINDS)
def test_the_choices_of_one_request_compute_its_prompt_once(kinds):
    cast = cast_of(kinds)
    prompt = cast.prompt(200)
    for _ in range(4):
        cast.ask(prompt, max_tokens=1)
    assert cast.finish() == 192 + 4 * 8


@pytest.mark.parametrize("kinds", KINDS)
def test_a_next_turn_starts_from_the_answer_or_else_from_the_prompt_less_its_preface(kinds):
    cast = cast_of(kinds)
    prompt, question = cast.prompt(130), cast.prompt(10)
    _, answer = cost_of(cast, prompt, max_tokens=100)
    assert cost_of(cast, prompt + answer + question)[0] <= 16 + 10
    assert cost_of(cast, prompt + answer[:-10] + question)[0] <= 16 + 10
    assert cost_of(cast, prompt[:-4] + question)[0] <= 16 + 10


@pytest.mark.parametrize("kinds", STATEFUL)
def test_a_system_prompt_gets_a_checkpoint_once_two_prompts_part_there(kinds):
    cast = cast_of(kinds)
    system = cast.prompt(400)
    first, second, third = (cost_of(cast, system + cast.prompt(100))[0] for _ in range(3))
    assert (first, third) == (500, 100)
    assert second < 500 / 2, "a long prompt leaves checkpoints on its way"


@pytest.mark.parametrize("kinds", STATEFUL)
def test_prompts_that_arrive_together_compute_their_system_prompt_at_most_twice(kinds):
    cast = cast_of(kinds)
    system = cast.prompt(160)
    for _ in range(8):
        cast.ask(system + cast.prompt(50), max_tokens=1)
    assert cast.finish() <= 2 * 160 + 8 * 50


def test_a_long_answer_does_not_push_other_checkpoints_out():
    cast = cast_of("recurrent", seats=1, cached_slots=4)
    prompt = cast.prompt(40)
    cost_of(cast, prompt)
    cost_of(cast, cast.prompt(3), max_tokens=300)
    assert cost_of(cast, prompt)[0] == 8


@pytest.mark.parametrize("actor", [Actor.SCHEDULER, Actor.KV_MANAGER, Actor.EXECUTOR, Actor.DETOKENIZER])
@pytest.mark.parametrize("kinds", ["sliding:40", "full recurrent"])
@pytest.mark.parametrize("done_tokens", [100, 275, 290])
def test_a_kill_in_a_prompt_or_an_answer_costs_little(kinds, actor, done_tokens):
    cast = cast_of(kinds)
    cast.ask(cast.prompt(200), max_tokens=100)
    cast.run_until(lambda: cast.world.model.computed_tokens >= done_tokens)
    cast.world.kill(cast.world.player(actor), mid_turn=True)
    # The steps in flight or the page that it was filling, and then a few tokens on their way and a canary.
    assert cast.finish() <= 299 + (2 * 32 if done_tokens < 200 else 16) + 8


def test_a_preempted_sequence_goes_on_from_a_checkpoint():
    cast = cast_of("full recurrent", pages=16, context_tokens=256)
    cast.scheduler.forecast.least_tokens = 1
    for _ in range(2):
        cast.ask(cast.prompt(20), max_tokens=112, stop=("never",))
    assert cast.finish() <= 2 * 131 + 2 * 16
    assert cast.scheduler.preemptions


def test_a_long_answer_whose_last_pages_were_evicted_goes_on_from_a_checkpoint_on_its_way():
    cast = cast_of("full recurrent", pages=48, context_tokens=768)
    prompt = cast.prompt(20)
    _, answer = cost_of(cast, prompt, max_tokens=620)
    cost_of(cast, cast.prompt(160))  # This takes the pages that were free, and a few more.
    assert 2 * 16 < cost_of(cast, prompt + answer)[0] < 256


def test_requests_in_different_rope_regimes_share_nothing():
    cast = cast_of("full", short_rope=100)
    prompt = cast.prompt(100)
    assert [cost_of(cast, prompt, max_tokens=count)[0] for count in (1, 2, 1, 3)] == [100, 101, 4, 6]
