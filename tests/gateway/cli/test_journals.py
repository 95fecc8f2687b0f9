"""`greenroom serve --record`, `replay` and `trace`."""

import json
import re
import shutil
from collections import Counter
from signal import SIGKILL, SIGSEGV
from types import SimpleNamespace

import pytest

from greenroom.actors.runtime.journal import segments
from greenroom.messages.cast import Actor
from tests.chaos.workload import BODIES, FLAGS, STREAMED, calm_answers, under_load
from tests.servers import FIVE, ONE_THREAD, greenroom, serve

SMALL = 1 << 20
KEY = "sk-not-for-the-journal"


@pytest.fixture(scope="module")
def stormy(tiny_model, tiny_adapters, tmp_path_factory):
    """The journal of a server whose every actor was killed, and which was then killed itself, under load."""
    folder = tmp_path_factory.mktemp("stormy") / "journal"
    with serve(tiny_model, *FLAGS, *tiny_adapters, "--record", folder, "--log-level", "debug") as server:
        calm = calm_answers(server)
        with under_load(server, calm, STREAMED, may_be_cut=True) as load:
            for actor, number in [*((actor, SIGKILL) for actor in Actor), ("executor", SIGSEGV)]:
                server.kill(actor, number)
                load.wait_for_events()
        with server.client().completions.create(model=server.model, prompt="Hi", n=16, max_tokens=999, stream=True):
            server.stop(SIGKILL)
        log = server.log
    return SimpleNamespace(folder=folder, calm=calm, log=log)


@pytest.fixture(scope="module")
def rotated(tiny_model, tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rotated")
    with serve(
        tiny_model, *FLAGS, *ONE_THREAD, *tiny_adapters, "--record", folder, "--record-max-bytes", SMALL
    ) as server:
        first = {segments(folder, actor)[0] for actor in Actor}
        with under_load(server, calm_answers(server)) as load:
            while any(path.exists() for path in first):
                load.wait_for_answers()
    return folder


def compared(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return int(re.search(r"Compared (\d+) messages", result.stdout)[1])


def test_the_debug_log_follows_a_request_through_every_actor_and_quotes_no_prompt(stormy):
    lines = [line for line in stormy.log.splitlines() if stormy.calm["chat"].id in line]
    assert {re.search(r"actor=(\w+)", line)[1] for line in lines} == set(Actor)
    assert "rivers" not in stormy.log


def test_a_journal_is_private_to_its_owner(stormy):
    assert stormy.folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in stormy.folder.iterdir()} == {0o600}


@pytest.mark.parametrize("actor", list(Actor))
def test_each_actor_replays_through_all_its_incarnations(stormy, actor):
    assert len(segments(stormy.folder, actor)) >= 2
    assert compared(greenroom("replay", stormy.folder, actor)) > len(BODIES)


def test_a_journal_stays_within_its_bound(rotated):
    assert SMALL / 2 < sum(path.stat().st_size for path in rotated.iterdir()) <= SMALL


@pytest.mark.thorough(but=["scheduler", "kv_manager"])
@pytest.mark.parametrize("actor", list(Actor))
def test_each_actor_replays_after_the_journal_has_rotated(rotated, actor):
    assert compared(greenroom("replay", rotated, actor)) > len(BODIES)


def test_a_torn_tail_is_left_out_and_damage_is_an_error(stormy, tmp_path):
    path = tmp_path / "scheduler-1.journal"
    data = segments(stormy.folder, Actor.SCHEDULER)[0].read_bytes()
    path.write_bytes(data)
    whole = compared(greenroom("replay", tmp_path, "scheduler"))
    path.write_bytes(data[: len(data) // 2])
    assert 0 < compared(greenroom("replay", tmp_path, "scheduler")) < whole
    path.write_bytes(data[:5000] + bytes([data[5000] ^ 1]) + data[5001:])
    for command in ["replay", tmp_path, "scheduler"], ["trace", tmp_path]:
        result = greenroom(*command)
        assert result.returncode == 1
        assert re.fullmatch(r"error: .* is damaged at byte \d+\n", result.stderr)


def test_replay_shows_the_first_difference_that_other_code_makes(stormy, tmp_path):
    (tmp_path / "loud.py").write_text(
        "from msgspec.structs import replace\n"
        "from greenroom.actors.detokenizer import Detokenizer\n"
        "class Loud(Detokenizer):\n"
        "    def send(self, to, message, epoch=0):\n"
        "        super().send(to, replace(message, text='LOUD') if message.index == 5 else message, epoch)\n"
    )
    result = greenroom("replay", stormy.folder, "detokenizer", "loud:Loud", cwd=tmp_path)
    assert result.returncode == 1
    recorded, replayed = re.findall(r"(?:recorded|replayed): (.*)", result.stdout)
    assert "index=5" in recorded
    assert ('text="LOUD"' in recorded, 'text="LOUD"' in replayed) == (False, True)
    assert re.search(r"after [1-9]\d* messages matched; debug it with --stop-at \d+", result.stderr)


def test_a_replay_with_nothing_to_compare_fails(tmp_path):
    result = greenroom("replay", tmp_path, "scheduler")
    assert result.returncode == 1
    assert "compared 0 messages" in result.stderr


@pytest.mark.thorough(but=["executor"])
@pytest.mark.parametrize("actor", ["tokenizer", "executor", "detokenizer"])
def test_a_replay_whose_model_has_gone_is_one_line(orphaned, actor):
    result = greenroom("replay", orphaned, actor)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*moved-away.*\n", result.stderr)


@pytest.fixture(scope="module")
def orphaned(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orphaned")
    with serve(shutil.copytree(tiny_model, folder / "moved-away"), "--record", folder, "--api-key", KEY):
        pass
    shutil.rmtree(folder / "moved-away")
    return folder


def test_no_api_key_is_recorded(orphaned):
    assert not any(KEY.encode() in path.read_bytes() for path in orphaned.iterdir())


def test_replay_stops_in_a_debugger_just_before_a_message(stormy):
    def replay(number, typed):
        return greenroom("replay", stormy.folder, "scheduler", "--stop-at", number, input=typed)

    result = replay(1, "p type(messages[0]).__name__, core.epoch\ncontinue\n")
    assert "('Cue', 0)" in result.stdout
    assert compared(result)
    assert replay(20, "quit\n").stderr.startswith("error: stopped at message")
    assert "there is no message 99999999" in replay(99999999, "").stderr


def test_trace_writes_a_private_timeline_of_every_incarnation(stormy, tmp_path):
    path = tmp_path / "trace.json"
    assert greenroom("trace", stormy.folder, "-o", path).returncode == 0
    events = json.loads(path.read_text())["traceEvents"]
    assert path.stat().st_mode & 0o777 == 0o600
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    slices = [event for event in events if event["ph"] == "X"]
    assert all(event["ts"] >= 0 and event["dur"] >= 0 for event in slices)
    epochs = Counter(names[pid] for pid, _ in {(event["pid"], event["tid"]) for event in slices})
    assert epochs == dict.fromkeys(Actor, 2) | {"executor": 3}
    begun, ended = (Counter(event["id"] for event in events if event["ph"] == phase) for phase in "be")
    assert begun[stormy.calm["chat"].id] == 1
    assert begun == ended


def test_trace_prints_one_requests_way_through_the_actors(stormy):
    request_id = stormy.calm["chat"].id
    lines = greenroom("trace", stormy.folder, "--request", request_id).stdout.splitlines()
    assert all(set(re.findall(r"cmpl-\w+", line)) == {request_id.removeprefix("chat")} for line in lines)
    senders = list(dict.fromkeys(line.split()[2] for line in lines))
    assert senders == [f"{actor}#1" for actor in ("gateway", *FIVE)]
    assert sum("-> client Delta" in line for line in lines) == stormy.calm["chat"].token_counts[1]
    assert "has nothing about request nobody" in greenroom("trace", stormy.folder, "--request", "nobody").stderr
