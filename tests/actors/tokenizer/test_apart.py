"""What goes wrong in a child through no fault of its input is never a refusal. test_vetting.py has what is."""

import errno
import os
import signal
import threading

import pytest

from greenroom.actors.tokenizer import apart
from greenroom.actors.tokenizer.apart import Thwarted, run_apart

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def run(work):
    run_apart(work, ValueError, "Working", 10, 1 << 30)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left")


def test_a_child_that_waits_for_a_lock_of_another_thread_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(apart, "_MOST_IDLE_S", 0.3)
    (lock := threading.Lock()).acquire()

    def work():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            lock.acquire()
        (tmp_path / "done").touch()

    run(work)
    assert (tmp_path / "done").exists()


@pytest.mark.parametrize(("work", "cause"), [(die, "killed 3 times"), (fill_the_disk, "No space left")])
def test_the_machines_troubles_are_not_blamed_on_the_input(work, cause):
    with pytest.raises(Thwarted, match=cause):
        run(work)
