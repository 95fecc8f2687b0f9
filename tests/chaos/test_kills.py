"""Signals to real processes, under load."""

import asyncio
import os
import random
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, SIGSEGV, SIGSTOP, SIGTERM

import psutil
import pytest

from greenroom.gateway.cli.streams import open_session
from tests.chaos.workload import BODIES, ENDLESS, FLAGS, SEATS, answers, ask, calm_answers, under_load
from tests.checkpoints import tiny_checkpoint
from tests.loras import adapter_flags
from tests.servers import FIVE, serve, wait_until
from tests.thorough import THOROUGH

LONG_PROMPT = {"long": {"prompt": list(range(10, 210)), "max_tokens": 1, "temperature": 0, "logprobs": 1}}


def signal_together(server, names, number=SIGKILL):
    rows = wait_until(lambda: (rows := server.rows()).keys() >= set(names) and rows, names)
    for name in names:
        os.kill(rows[name].pid, number)
    wait_until(lambda: not any(psutil.pid_exists(rows[name].pid) for name in names), f"the end of {names}")


@pytest.mark.thorough(but=["*-SIGKILL", "scheduler-SIGSTOP", "executor-*", "kv_manager-SIGSEGV"])
@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP, SIGSEGV, SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize("actor", FIVE)
def test_open_and_queued_requests_outlive_any_one_actor(server, calm, actor, number):
    pids, restarts = server.pids(), server.restarts()
    with under_load(server, calm) as load:
        wait_until(lambda: server.rows()["scheduler"].queue_depth > SEATS, "a queue")
        server.kill(actor, number)
        load.wait_for_answers()
    assert server.restarts() == restarts | {actor: restarts[actor] + 1}
    assert [name for name, pid in server.pids().items() if pid != pids[name]] == [actor]


@pytest.mark.thorough(but=["scheduler+kv_manager-*", "*standby*", "*+kv_manager+executor+*-SIGSEGV"])
@pytest.mark.parametrize(
    ("actors", "number"),
    [
        (("scheduler", "kv_manager"), SIGKILL),
        (("scheduler", "executor"), SIGKILL),
        (("kv_manager", "executor"), SIGSEGV),
        (("tokenizer", "detokenizer"), SIGKILL),
        (("executor", "executor_standby"), SIGKILL),
        (FIVE, SIGKILL),
        (FIVE, SIGSTOP),
        (FIVE, SIGSEGV),
    ],
    ids=lambda value: getattr(value, "name", None) or "+".join(value),
)
def test_requests_outlive_several_actors_at_once(server, calm, actors, number):
    with under_load(server, calm) as load:
        signal_together(server, actors, number)
        load.wait_for_answers()


@pytest.mark.thorough(but=["scheduler", "executor"])
@pytest.mark.parametrize("actor", FIVE)
def test_requests_outlive_an_actor_that_is_killed_again_as_it_recovers(server, calm, actor):
    with under_load(server, calm) as load:
        for _ in range(4):
            server.kill(actor)
        load.wait_for_answers()


def test_requests_outlive_random_kills_that_overlap(server, calm):
    rng = random.Random(0)
    with under_load(server, calm) as load:
        for _ in range(20 if THOROUGH else 4):
            for actor in rng.choices(FIVE, k=3):
                with suppress(KeyError, ProcessLookupError):
                    os.kill(server.rows()[actor].pid, rng.choice((SIGKILL, SIGKILL, SIGSEGV)))
            load.wait_for_answers()


@pytest.mark.thorough
def test_requests_outlive_the_actors_and_all_that_stood_ready_to_replace_them(server, calm):
    with under_load(server, calm) as load:
        signal_together(server, [*FIVE, *(f"{actor}_understudy" for actor in FIVE), "executor_standby"])
        load.wait_for_answers()


def test_a_server_that_is_killed_while_idle_any_number_of_times_is_no_crash_loop(server, calm):
    for _ in range(15):
        server.kill("scheduler")
        assert answers(server, {"greedy": BODIES["greedy"]})["greedy"] == calm["greedy"]


@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP], ids=lambda number: number.name)
@pytest.mark.parametrize("actor", [actor for actor in FIVE if actor != "kv_manager"])
def test_cached_pages_survive_a_kill_or_a_hang(server, actor, number):
    before = calm_answers(server, LONG_PROMPT)["long"]
    server.kill(actor, number)
    after = calm_answers(server, LONG_PROMPT)["long"]
    assert (after, after.cached_tokens) == (before, 192)


def test_the_pages_of_an_open_request_survive_the_kv_manager(server):
    prompt = list(range(300, 400))
    client = server.client()
    with client.completions.create(model=server.model, **ENDLESS | {"prompt": prompt}) as stream:
        next(stream)
        server.kill("kv_manager")
        wait_until(lambda: server.state("kv_manager")["holders"]["by_id"], "the holdings")
    assert calm_answers(server, {"": {"prompt": prompt, "max_tokens": 1}})[""].cached_tokens == 96


def test_no_page_is_trusted_after_the_executor_segfaults(server):
    before = calm_answers(server, LONG_PROMPT)["long"]
    with arena_file(server, "kv").open("r+b") as kv:
        kv.write(b"\x3f" * (4 << 20))
    assert calm_answers(server, LONG_PROMPT)["long"] != before
    server.kill("executor", SIGSEGV)
    server.pids()
    after = calm_answers(server, LONG_PROMPT)["long"]
    assert (after, after.cached_tokens) == (before, 0)


def test_no_process_can_write_the_weights(server):
    with pytest.raises(PermissionError), arena_file(server, "weights").open("r+b", buffering=0) as weights:
        weights.write(b"scribble")


def test_recovery_needs_neither_the_checkpoint_nor_room_in_the_cache(tmp_path, calm, tiny_adapters):
    model = tiny_checkpoint(tmp_path / "model")
    with serve(model, *FLAGS, *tiny_adapters, "--max-model-len", 448, "--kv-cache-memory-bytes", "136K") as server:
        (model / "model.safetensors").unlink()
        with under_load(server, calm) as load:
            for names in (["executor", "executor_standby", "executor_understudy"], *([actor] for actor in FIVE)):
                signal_together(server, names)
                load.wait_for_answers()
        assert server.log.count("Loading weights: 100%") == 1


@pytest.fixture(scope="module")
def real_victim(real_model, tmp_path_factory):
    with serve(real_model, *FLAGS, *adapter_flags(tmp_path_factory.mktemp("adapters"), real_model)) as server:
        yield server


def test_a_real_model_gives_the_calm_answers_through_every_kind_of_death(real_victim):
    server, bodies = real_victim, {name: body | {"max_tokens": 20} for name, body in BODIES.items()}
    calm, restarts = calm_answers(server, bodies), sum(server.restarts().values())
    with under_load(server, calm, bodies) as load:
        for actor, number in [*((actor, SIGKILL) for actor in FIVE), ("executor", SIGSTOP), ("executor", SIGSEGV)]:
            server.kill(actor, number)
            load.wait_for_events()
        signal_together(server, FIVE)
    assert sum(server.restarts().values()) == restarts + 12


def test_a_step_that_is_longer_than_the_hang_timeout_is_no_hang(real_model):
    tokens = 1500 if THOROUGH else 800  # Seconds of work for one thread, either way.
    with serve(real_model, "--hang-timeout", 1, "--threads", 1, "--max-num-batched-tokens", 2048) as server:
        answer = calm_answers(server, {"": {"prompt": list(range(1000, 1000 + tokens)), "max_tokens": 1}})[""]
        assert answer.token_counts == (tokens, 1)
        assert server.restarts()["executor"] == 0


def arena_file(server, name):
    descriptors = Path(f"/proc/{server.pid}/fd").iterdir()
    return next(path for path in descriptors if f"greenroom-{name}" in os.path.realpath(path))


@pytest.mark.thorough(but=["grammar"])
@pytest.mark.parametrize("name", ["grammar", "tool call", "several choices"])
def test_kills_in_the_middle_of_one_answer_change_nothing(real_victim, name):
    """The model is real, so that the answer takes long enough for each kill to land inside it."""
    body = BODIES[name] | ({"n": 4} if name == "several choices" else {})
    (calm,) = calm_answers(real_victim, {name: body}).values()
    victims, pids = list(FIVE), real_victim.pids()

    def kill_the_next(text):
        if victims:
            os.kill(pids[victims.pop()], SIGKILL)

    async def ask_under_fire():
        async with open_session(real_victim.url) as http:
            return await ask(http, body | {"cache_salt": "cold"}, kill_the_next)

    assert asyncio.run(ask_under_fire()) == calm
    assert not victims
    wait_until(lambda: not any(psutil.pid_exists(pids[actor]) for actor in FIVE), "the end of the victims")
