import pytest

from greenroom.actors.runtime import journal
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.journal import MAGIC, JournalError, Recorder, read_records, segments
from greenroom.actors.runtime.replay import first_difference, turns
from greenroom.actors.scheduler import Scheduler
from greenroom.messages.cast import Actor, Cue
from greenroom.messages.config import Options
from greenroom.messages.control import Setup
from greenroom.messages.requests import Cancel
from greenroom.messages.sampling import Logprobs
from greenroom.messages.steps import Sample, Tokens
from tests.toys import toy_plan

SHARE_BYTES = 200_000


def record(folder, messages):
    """One incarnation of the scheduler, with a turn for each message."""
    options = Options(record=str(folder), record_max_bytes=SHARE_BYTES * len(Actor))
    core = Scheduler(toy_plan(), Board())
    recorder = Recorder(core, Setup(Actor.SCHEDULER, "greenroom.actors.scheduler:Scheduler", options, ""))
    for message in messages:
        recorder.received([message])
        recorder.sent(core.handle(message))
    return recorder


def rewrite(path, data):
    path.unlink()  # ext4 flushes a file that is truncated and written again.
    path.write_bytes(data)


@pytest.fixture
def segment(tmp_path):
    record(tmp_path, [Cue(1), Cancel("a"), Cancel("b")])
    (path,) = segments(tmp_path, Actor.SCHEDULER)
    return path


@pytest.mark.parametrize("padding", [b"", bytes(4096)], ids=["a kill", "a power cut"])
def test_a_file_that_is_cut_anywhere_gives_the_records_before_the_cut(segment, padding):
    data, whole, counts = segment.read_bytes(), list(read_records(segment)), []
    for cut in range(len(data) + 1):
        rewrite(segment, data[:cut] + padding)
        found = list(read_records(segment))
        assert found == whole[: len(found)]
        counts.append(len(found))
    assert counts == sorted(counts)
    assert set(counts) == set(range(8))


def test_a_change_to_any_byte_is_noticed(segment):
    data = segment.read_bytes()
    for place in range(len(data)):
        rewrite(segment, data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        with pytest.raises(JournalError):
            list(read_records(segment))


def test_another_format_is_refused_by_name(segment):
    segment.write_bytes(segment.read_bytes().replace(MAGIC, b"greenroom journal 99\n"))
    with pytest.raises(JournalError, match="another journal format"):
        list(read_records(segment))


def test_another_message_version_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MESSAGE_VERSION", 99)
    record(tmp_path, [Cue(1)])
    with pytest.raises(JournalError, match="messages of version 99"):
        list(turns(tmp_path, Actor.SCHEDULER))


def test_the_message_that_an_actor_died_on_is_there(tmp_path):
    record(tmp_path, [Cue(1)]).received([Cancel("fatal")])
    *_, last = turns(tmp_path, Actor.SCHEDULER)
    assert (list(last.received), last.sent) == ([Cancel("fatal")], None)


def test_rotation_keeps_the_newest_turns_with_no_gap_and_the_state_before_them(tmp_path):
    record(tmp_path, [Cue(7), *(Cancel(str(number)) for number in range(10_000))])
    kept = [(turn.core.epoch, int(turn.received[0].id)) for turn in turns(tmp_path, Actor.SCHEDULER)]
    assert kept == [(7, number) for number in range(10_000 - len(kept), 10_000)]
    assert SHARE_BYTES / 2 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= SHARE_BYTES


def test_restarts_leave_a_bounded_number_of_files_and_touch_no_others(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for epoch in range(300):
        record(tmp_path, [Cue(epoch)])
    assert len(segments(tmp_path, Actor.SCHEDULER)) <= 256
    assert (tmp_path / "notes.txt").exists()


def test_a_disk_that_fails_stops_the_recording_and_not_the_actor(tmp_path):
    recorder = record(tmp_path / "gone", [Cue(1)])
    (tmp_path / "gone").mkdir()
    recorder.received([Cancel("a")])
    assert not segments(tmp_path / "gone", Actor.SCHEDULER)


def test_outputs_are_compared_to_the_bit_and_to_the_last_message():
    def sent(logprob):
        return "detokenizer", Tokens((Sample("a", 0, Logprobs(logprob)),)), 0

    assert first_difference([sent(float("nan"))], [sent(float("nan"))]) is None
    assert first_difference([sent(0.0)], [sent(-0.0)])
    assert first_difference([sent(0.0)], [sent(0.0), sent(1.0)]) == (None, sent(1.0))
