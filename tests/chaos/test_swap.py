"""`greenroom swap`, under load."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from greenroom.messages.cast import Actor
from tests.chaos.workload import ENDLESS, SEATS, answers, under_load
from tests.manual.pages import blocks
from tests.servers import ONE_THREAD, serve, wait_until

SCHEDULER = "greenroom.actors.scheduler:Scheduler"


@pytest.mark.thorough(but=["gateway", "scheduler", "executor"])
@pytest.mark.parametrize("actor", list(Actor))
def test_an_actor_is_swapped_with_no_request_failed_or_cut(server, calm, actor):
    before = server.rows()
    with under_load(server, calm) as load:
        result = server.cli("swap", actor)
        load.wait_for_answers()
    after = server.rows()
    assert (result.returncode, result.stderr) == (0, "")
    assert f"pid {after[actor].pid}" in result.stdout
    assert (after[actor].epoch, after[actor].restarts) == (before[actor].epoch + 1, before[actor].restarts)
    old = [row.pid for name, row in before.items() if name.startswith(actor)]
    wait_until(lambda: not any(map(psutil.pid_exists, old)), "the old code to go")


def test_several_swaps_at_once_all_succeed(server, calm):
    with under_load(server, calm), ThreadPoolExecutor() as threads:
        list(threads.map(server.swap, ["scheduler", "scheduler", "kv_manager", "detokenizer"]))


@pytest.mark.parametrize(
    ("implementation", "reason"),
    [
        ("no_such_module:Scheduler", "No module named 'no_such_module'"),
        ("greenroom.actors.kv_manager:KvManager", "is not a subclass of the scheduler's class"),
        ("tests.chaos.replacements:FromTheFuture", "speaks message version"),
        ("tests.chaos.replacements:FailsToBuild", "no licence file"),
        ("tests.chaos.replacements:DiesAsItLoads", "exit code 3"),
    ],
)
def test_a_replacement_that_cannot_start_is_refused_and_the_old_one_goes_on(server, calm, implementation, reason):
    pids = server.pids()
    result = server.cli("swap", "scheduler", implementation)
    assert result.returncode == 1
    assert reason in result.stderr
    assert result.stderr.count("\n") == 1
    assert server.pids() == pids
    server.kill("scheduler")
    assert answers(server) == calm


def test_a_replacement_that_crashes_at_work_is_rolled_back(server, calm):
    with under_load(server, calm) as load:
        result = server.cli("swap", "scheduler", "tests.chaos.replacements:CrashesAtWork")
        load.wait_for_answers()
    assert result.returncode == 1
    assert "goes on with the code that it had" in result.stderr
    assert server.rows()["scheduler"].implementation == SCHEDULER


def test_a_replacement_that_fails_its_test_request_is_rolled_back_and_health_never_fails(server, calm):
    with server.client().completions.create(model=server.model, **ENDLESS) as stream:
        next(stream)
        version = server.snapshot("gateway")["roster"]["version"]
        with pytest.raises(Exception, match="failed a test request: Not today"):
            server.swap("tokenizer", "tests.chaos.replacements:RefusesEverything")
        wait_until(lambda: server.snapshot("gateway")["roster"]["version"] >= version + 2, "the old code")
        assert server.health() == 200
        assert server.rows()["gateway"].queue_depth
    assert answers(server) == calm


def test_a_gateway_that_cannot_serve_is_rolled_back_though_the_old_one_still_can(server, calm, tmp_path):
    (tmp_path / "deaf.py").write_text(
        "import os, time\n"
        "from greenroom.gateway.actor import Gateway\n"
        "class Deaf(Gateway):\n"
        "    def recast(self, before):\n"
        "        time.sleep(0.5)\n"
        "        os._exit(1)\n"
    )
    with under_load(server, calm):
        result = server.cli("swap", "gateway", "deaf:Deaf", cwd=tmp_path)
    assert result.returncode == 1
    assert "before it had served a request" in result.stderr


@pytest.mark.thorough
def test_a_swapped_gateway_stays_for_its_open_streams_even_through_a_recovery(server):
    old = server.pids()["gateway"]
    with server.client().completions.create(model=server.model, **ENDLESS) as stream:
        next(stream)
        server.swap("gateway")
        assert server.rows()["gateway_draining"].pid == old
        server.kill("scheduler")
        assert any(chunk.choices[0].index >= 2 * SEATS for chunk in stream)
        wait_until(lambda: server.state("scheduler")["running"], "the old gateway to send its requests again")
        assert server.rows()["gateway"].queue_depth == 0
    wait_until(lambda: not psutil.pid_exists(old), "the old gateway to end")


def test_a_swap_runs_the_code_that_is_there_now_and_a_restart_keeps_it(server, tmp_path):
    def write_policy(rank):
        source = f"class Policy(Scheduler):\n    def rank(self, sequence):\n        return {rank}\n"
        (tmp_path / "policy.py").write_text("from greenroom.actors.scheduler import Scheduler\n" + source)

    def rank_in_use():
        with server.client().completions.create(model=server.model, **ENDLESS) as stream:
            next(stream)
            return wait_until(lambda: server.state("scheduler")["running"])[0]["rank"]

    write_policy(1)
    assert server.cli("swap", "scheduler", "policy:Policy", cwd=tmp_path).returncode == 0
    assert rank_in_use() == 1
    write_policy(22)
    server.kill("scheduler")
    assert rank_in_use() == 1
    server.swap("scheduler")
    assert rank_in_use() == 22
    server.swap("scheduler", SCHEDULER)
    assert rank_in_use() == 0


def test_the_documented_policy_lets_short_prompts_go_first(tiny_model, tmp_path):
    source = blocks("docs/reliability.md", "python")[0]
    (tmp_path / "policy.py").write_text(source)

    def order_of_answers():
        prompts = [[5] * 60, [6] * 40, [7] * 20, [8] * 30]
        options = {"max_tokens": 500, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = server.client().completions.create(model=server.model, prompt=prompts, **options)
        return list(dict.fromkeys(choice.index for chunk in stream for choice in chunk.choices))

    with serve(tiny_model, *ONE_THREAD, "--max-num-seqs", 1) as server:
        assert order_of_answers() == [0, 1, 2, 3]
        assert server.cli("swap", "scheduler", "policy:ShortestFirst", cwd=tmp_path).returncode == 0
        assert order_of_answers() == [2, 3, 1, 0]
