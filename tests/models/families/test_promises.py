"""Every family gives the same tokens and logprob bits across batch, chunks, cache, preemption and a kill."""

from contextlib import ExitStack
from functools import cache

import pytest
import structlog
from msgspec.structs import replace

from greenroom.actors.runtime.cache_sizes import context_pages
from greenroom.messages.cast import Actor
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Request
from greenroom.messages.sampling import Sampling
from greenroom.models.runner import Chunk
from tests.chaos.workload import calm_answers, under_load
from tests.models.arena import Arena
from tests.models.families.cases import THOROUGH, families, first_cases
from tests.models.families.cast import CONTEXT_TOKENS, Cast
from tests.models.families.scoring import random_tokens, regime_for
from tests.models.quantized.cases import named
from tests.models.tables import Tables
from tests.servers import serve


def request(number, prompt, max_tokens):
    """The stop string never comes. With it the scheduler must guess the answer's length, and lets too many in."""
    settings = Settings(max_tokens=max_tokens, ignore_eos=True, stop=("!",), temperature=number % 2, top_logprobs=2)
    return Request(f"r{number}", TokenIds(tuple(prompt)), settings, seed=number, arrived_ns=number)


# Some share a prefix, some outgrow the window, and the third alone is short enough for LongRoPE's first regime.
PREFIX = random_tokens(100)
MIXED = [
    request(0, PREFIX + random_tokens(9, 1), 12),
    request(1, PREFIX[:81] + random_tokens(30, 2), 10),
    request(2, PREFIX[:35], 14),
    request(3, random_tokens(1, 3), 70),
    request(4, random_tokens(64, 4), 5),
]
GROWING = [request(number, random_tokens(3, number), 100) for number in (5, 6, 7)]

# Between them these have each kind of code, in dense layers and in experts, with zero points and orders of inputs.
QUANTIZED = named(
    "gptq-4-asymmetric-act-order", "gptq-moe-act-order", "ct-w8a8", "ct-nvfp4", "ct-mixed", "mxfp4-gpt-oss"
)

each_family = pytest.mark.parametrize("case", first_cases() + QUANTIZED)


def alone(arena, runner, request):
    """With no scheduler: the prompt in one chunk, and then a token at a time."""
    tokens, settings, picks, start = list(request.prompt.ids), request.settings, [], 0
    tables, regime = (
        Tables(arena.info.cache_groups, range(arena.pages)),
        regime_for(arena.info, len(tokens) + settings.max_tokens - 1),
    )
    sampling = Sampling(seed=request.seed, temperature=settings.temperature, top_logprobs=settings.top_logprobs)
    while len(picks) < settings.max_tokens:
        chunk = Chunk(tokens[start:], start, tables.for_chunk(start, len(tokens)), sampling, regime=regime)
        (pick,) = runner.run([chunk])
        picks.append(((pick.token, pick.logprobs.chosen), *pick.logprobs.top))
        start = len(tokens)
        tokens.append(pick.token)
    return picks


@pytest.fixture(scope="module")
def load(save):
    @cache
    def load(case):
        arena = arenas.enter_context(Arena(save(case).folder, "bfloat16", slots=40))
        runner = arena.runner(threads=1, max_model_len=CONTEXT_TOKENS)
        return arena, cache(lambda *requests: [alone(arena, runner, request) for request in requests])

    with ExitStack() as arenas, structlog.testing.capture_logs():
        yield load


@each_family
@pytest.mark.parametrize(("step_tokens", "threads"), [(7, 1), (200, 3)])
def test_in_a_batch_in_any_chunks_cold_and_cached(load, case, step_tokens, threads):
    arena, expected = load(case)
    answers, cast = expected(*MIXED), Cast(arena, step_tokens=step_tokens, threads=threads)
    cast.ask(MIXED)
    assert cast.answers() == answers
    cast.ask([replace(request, id=f"{request.id} again") for request in MIXED])
    assert cast.answers() == answers
    assert cast.deltas["r0 again"][0].cached_tokens >= 64


@each_family
def test_when_preempted(load, case):
    arena, expected = load(case)
    answers, cast = expected(*GROWING), Cast(arena, step_tokens=16, pages=context_pages(arena.info, CONTEXT_TOKENS) + 1)
    cast.ask(GROWING)
    assert cast.answers() == answers
    # A sequence with no pages never grows, so it is never preempted.
    assert cast.player(Actor.SCHEDULER).core.state.preemptions or not arena.info.page_bytes


@each_family
def test_when_actors_are_killed(load, case):
    """An executor dies between running a step and saying so, which spoils state that is updated in place."""
    arena, expected = load(case)
    answers, cast = expected(*MIXED), Cast(arena, step_tokens=24)
    cast.ask(MIXED)
    for tokens, actor in (3, Actor.EXECUTOR), (30, Actor.SCHEDULER), (80, Actor.EXECUTOR):
        cast.run_until_tokens(tokens)
        victim = cast.player(actor)
        cast.kill(victim, mid_turn=True)
    assert cast.answers() == answers
    assert not victim.running


def check_a_real_kill(folder):
    common = {"max_tokens": 120, "ignore_eos": True, "logprobs": 1, "temperature": 1}
    bodies = {seed: {"prompt": PREFIX[: 30 * seed], "seed": seed, **common} for seed in (1, 2, 3)}
    with serve(folder, "--max-model-len", 256, "--kv-cache-memory-bytes", "32M", "--threads", 1) as server:
        with under_load(server, calm_answers(server, bodies), bodies) as load:
            server.kill("executor")
            load.wait_for_answers()
        assert server.restarts()["executor"] == 1


@pytest.mark.thorough(but=["sliding"])
@pytest.mark.parametrize("kind", ["sliding", "chunked", "latent", "recurrent"])  # tests/chaos/ has "full".
def test_when_a_real_executor_is_killed(load, save, kind):
    cases = (tiny.CASES[0] for name, tiny in families().items() if name != "fallback")
    case = next((x for x in cases if any(group.kind == kind for group in load(x)[0].info.cache_groups)), None)
    if case is None:
        pytest.skip("no family has such a cache")
    check_a_real_kill(save(case).folder)


@pytest.mark.thorough
@pytest.mark.parametrize("case", named("gptq-v2-mixed", "gptq-moe-act-order"))
def test_when_a_quantized_checkpoints_real_executor_is_killed(saved):
    check_a_real_kill(saved.folder)


@pytest.mark.parametrize(
    "case", [tiny.CASES[0] for tiny in families().values()] if THOROUGH else [], ids=lambda x: x.architecture
)
def test_when_each_familys_real_executor_is_killed(saved):
    check_a_real_kill(saved.folder)
