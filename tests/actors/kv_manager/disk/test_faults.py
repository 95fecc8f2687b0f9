"""Real faults, and other processes."""

import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from greenroom.actors.kv_manager.disk import shelves
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.disk_folder import home_in, prepare
from tests.disks import PAGE_BYTES, hit, hits, open_store, page_files, path_of, write

A, B, C = (path_of(prompt, 4) for prompt in "abc")
NOBODY = 65534


def fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode


def assert_every_file_is_counted(folder, limit_pages):
    open_store(folder, limit_pages).touch([])
    with closing(sqlite3.connect(home_in(folder) / "ledger.sqlite")) as db:
        rows = dict(db.execute("SELECT lower(hex(name)), size_bytes FROM pages"))
        assert db.execute("SELECT size_bytes FROM total").fetchone() == (sum(rows.values()),)
    assert {path.stem for path in page_files(folder)} <= rows.keys()
    assert len(rows) <= limit_pages


def die_at_call(folder, number):
    """Dies just before one of the calls that change the disk."""
    calls, store = itertools.count(), open_store(folder, 3)

    def count(frame, event, function):
        reaches_disk = getattr(function, "__name__", "") in {"commit", "unlink", "replace", "write"}
        if event == "c_call" and reaches_disk and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    write(store, A[:2])
    write(store, B[:2])


def test_sigkill_at_each_step_of_a_first_write_and_of_an_eviction(tmp_path):
    for number in itertools.count():
        folder = tmp_path / str(number)
        if not (code := exit_code(fork(die_at_call, folder, number))):
            break
        assert code == -signal.SIGKILL
        assert len(page_files(folder)) <= 3
        store = open_store(folder, 3)
        assert all(hit(store, entry) == store.has(entry.key) for entry in A + B)
        assert_every_file_is_counted(folder, 3)
        write(store, B[:3])
        assert (hits(store, A + B), store.faults) == ("....xxx.", 0)
        assert not (home_in(folder) / "draft").exists()
    assert number > 15


def churn(folder, seed, rounds):
    draw, store = random.Random(seed), open_store(folder, 8)
    for _ in rounds:
        path = draw.choice([A, B, C, path_of(seed, 4)])
        write(store, path)
        hits(store, path)
    assert store.faults == 0


def test_servers_share_a_folder_while_others_are_killed(tmp_path):
    steady, draw = [fork(churn, tmp_path, seed, range(20)) for seed in range(2)], random.Random(0)
    for seed in range(2, 8):
        victim = fork(churn, tmp_path, seed, itertools.count())
        time.sleep(draw.uniform(0.01, 0.05))
        victim.kill()
        assert exit_code(victim) == -signal.SIGKILL
    assert [exit_code(process) for process in steady] == [0, 0]
    assert_every_file_is_counted(tmp_path, 8)


def test_a_stuck_writer_holds_up_no_reader_and_other_writers_give_up(tmp_path, monkeypatch):
    monkeypatch.setattr(shelves, "LOCK_WAIT_S", 0.01)
    write(store := open_store(tmp_path), A)
    with shelves.Shelves(tmp_path).locked():
        assert (hits(store, A), write(store, B), store.faults) == ("xxxx", 0, 1)
    assert write(store, B) == 4


@pytest.mark.parametrize("most_bytes", [0, 100_000])
def test_a_file_size_limit_costs_only_the_new_pages_and_one_log_line(tmp_path, most_bytes):
    """The lower limit stops the ledger. The higher one lets it through, and cuts a page off."""
    big_bytes = 200_000

    def work():
        write(store := open_store(tmp_path, 4, page_bytes=big_bytes), A)
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, before[1]))
        with capture_logs() as lines:
            assert [write(store, path_of(prompt, 2), big_bytes) for prompt in range(5)] == [0] * 5
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert [line["cause"] for line in lines] == ["File too large" if most_bytes else "disk I/O error"]
        assert (hits(store, A), store.faults, len(page_files(tmp_path))) == ("xxxx", 5, 4)
        assert not (home_in(tmp_path) / "draft").exists()
        assert write(store, B[:2], big_bytes) == 2

    assert exit_code(fork(work)) == 0


def test_on_a_disk_that_is_nearly_full_old_pages_make_way(tmp_path, monkeypatch):
    def usage(path):
        free_bytes = 10_000 + (6 - len(page_files(tmp_path))) * shelves.cost_bytes(PAGE_BYTES)
        return shutil._ntuple_diskusage(1_000_000, 1_000_000 - free_bytes, free_bytes)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    write(store := open_store(tmp_path), A)
    with capture_logs() as lines:
        write(store, B)
    assert hits(store, A + B) == "xx..xxxx"
    assert "nearly full" in lines[0]["cause"]


def test_a_read_only_folder_still_serves_and_is_refused_at_the_start():
    def work():
        if os.geteuid() == 0:  # Whom no mode stops. Another user can't reach pytest's folders.
            os.setuid(NOBODY)
        with tempfile.TemporaryDirectory(dir="/tmp") as name:
            write(store := open_store(folder := Path(name)), A)
            home_in(folder).chmod(0o500)
            assert (write(store, B), hits(store, A + B), store.faults) == (0, "xxxx....", 1)
            with pytest.raises(StartError, match="Permission denied"):
                prepare(folder)

    assert exit_code(fork(work)) == 0


def test_a_folder_that_vanishes_is_made_again(tmp_path):
    write(store := open_store(folder := tmp_path / "cache"), A)
    shutil.rmtree(folder)
    folder.write_text("in the way")
    store.touch(A)
    store.discard([A[0].key])
    assert (store.has(A[0].key), hits(store, A), write(store, B)) == (False, "....", 0)
    folder.unlink()
    assert (write(store, B), hits(store, B)) == (4, "xxxx")


@pytest.mark.parametrize("seed", range(9))
def test_a_lost_or_damaged_ledger_is_made_again_from_the_files(tmp_path, seed):
    write(store := open_store(tmp_path, 4), A)
    ledger, draw = home_in(tmp_path) / "ledger.sqlite", random.Random(seed)
    data = ledger.read_bytes()
    start = draw.randrange(len(data) // 4096) * 4096
    ledger.write_bytes([b"", data[:start], data[:start] + draw.randbytes(4096) + data[start + 4096 :]][seed % 3])
    assert hits(store, A) == "xxxx"
    write(store, B)  # This one may be lost.
    write(store, C)
    assert hits(store, A + B + C) == "........xxxx"


@pytest.mark.parametrize(
    ("sound", "rotten"), [(b"TRIGGER", b"TR\xc9GGER"), (b"new.size", b"new.\xf3ize"), (b"\x10\0\1\1", b"\x10\0\3\1")]
)
def test_so_is_one_with_a_flipped_bit(tmp_path, sound, rotten):
    write(store := open_store(tmp_path, 4), A)
    ledger = home_in(tmp_path) / "ledger.sqlite"
    ledger.write_bytes(ledger.read_bytes().replace(sound, rotten, 1))
    assert (write(store, B), write(store, C), hits(store, A + C)) == (0, 4, "....xxxx")


@pytest.mark.parametrize("total", [-(1 << 60), 1 << 60, "text"])
def test_so_is_one_whose_total_cannot_be_right(tmp_path, total):
    write(store := open_store(tmp_path, 4), A)
    with closing(sqlite3.connect(home_in(tmp_path) / "ledger.sqlite")) as db, db:
        db.execute("UPDATE total SET size_bytes = ?", (total,))
    store.touch([])
    assert (store.faults, hits(store, A), write(store, C), hits(store, A + C)) == (1, "xxxx", 4, "....xxxx")


def test_an_unusable_folder_is_refused_with_the_cause(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartError, match=r"can't keep the KV cache in .*file: Not a directory"):
        prepare(tmp_path / "file")
    home_in(tmp_path).symlink_to(tmp_path)
    with pytest.raises(StartError, match="is a link, or belongs to another user"):
        prepare(tmp_path)


def test_a_folder_that_others_could_read_is_closed_to_them(tmp_path):
    home_in(tmp_path).mkdir()
    home_in(tmp_path).chmod(0o777)
    prepare(tmp_path)
    assert home_in(tmp_path).stat().st_mode & 0o777 == 0o700
