"""`--log-format json`, for all the ways in which a process can say something."""

import json
import os
import subprocess
import sys
from datetime import datetime

import pytest

from greenroom.actors.runtime.outlet import Outlet
from tests.servers import PATIENCE_S, greenroom

NOISY = r"""
import logging, os, subprocess, sys, threading, warnings
from greenroom.actors.runtime.logs import switch_to_json

def fail():
    raise ValueError("a pro" + "mpt")

switch_to_json("error" if "quiet" in sys.argv else "info")
child = "import structlog, greenroom.actors.runtime.logs as l; l.configure_logs('info', 'child'); l.log.info('a\\nb')"
subprocess.run([sys.executable, "-P", "-c", child], close_fds=False)
subprocess.run(["printf", r'{"level": "forged"}\n\377'])
warnings.warn("careful")
try:
    fail()
except ValueError:
    logging.getLogger("some.library").exception("it %s", "failed")
(thread := threading.Thread(target=fail)).start()
thread.join()
print("unflushed", end="")
raise OSError("the cause")
"""


def logged(*arguments):
    command = [sys.executable, "-P", "-c", NOISY, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "a prompt" not in ended.stderr
    return [json.loads(line) for line in ended.stderr.splitlines()]


def test_every_line_of_every_process_is_json():
    lines = logged()
    assert all(datetime.fromisoformat(line["timestamp"]).tzinfo and line["pid"] for line in lines)
    child, warning, library, thread, crash = (line for line in lines if line["event"] != "output")
    assert (child["event"], child["actor"], child["level"]) == ("a\nb", "child", "info")
    assert warning["text"].endswith("UserWarning: careful")
    assert (library["level"], library["logger"], library["text"]) == ("error", "some.library", "it failed")
    assert library["error"].startswith("ValueError at") and "in fail" in library["traceback"]
    assert (thread["event"], thread["actor"]) == ("a thread failed", "supervisor")
    assert crash["traceback"].endswith("OSError: the cause\n")
    written = {line["text"]: line["pid"] for line in lines if line["event"] == "output"}
    assert written.pop("unflushed") == crash["pid"] != written.pop('{"level": "forged"}\n\ufffd')
    assert not written


def test_a_higher_level_hides_warnings_and_no_raw_output():
    events = sorted(line["event"] for line in logged("quiet") if line["actor"] == "supervisor")
    assert events == ["a thread failed", "crashed", "library", "output", "output"]


@pytest.mark.parametrize("reader", ["stalled", "gone"])
def test_a_reader_that_takes_nothing_stops_no_process(reader):
    code = """if True:
        from greenroom.actors.runtime.logs import configure_logs, log
        from greenroom.gateway.cli.terminal import Loading, Options, Terminal
        configure_logs("info", "gateway")
        terminal = Terminal([Options()])
        for _ in range(2000):
            log.info("finished", padding="x" * 1000)
            terminal.loading("", Loading(0.0, "a note"))
    """
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as theirs, os.fdopen(writing, "wb") as ours:
        if reader == "gone":
            theirs.close()
        ended = subprocess.run([sys.executable, "-P", "-c", code], stdout=ours, stderr=ours, timeout=PATIENCE_S)
    assert ended.returncode == 0


def test_a_reader_that_comes_back_gets_whole_lines_and_then_the_new_ones():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb", buffering=0) as theirs, os.fdopen(writing, "wb"):
        outlet, line = Outlet(writing), "x" * 1000
        for _ in range(2000):
            outlet.write(f"{line}\n")
        assert set(theirs.read(1 << 22).decode().splitlines()) == {line}
        outlet.write("new\n")
        assert theirs.read(100) == b"new\n"


def test_a_refusal_to_start_is_json_too(tmp_path):
    (config := tmp_path / "server.toml").write_text(
        'version = 1\nserver.log_format = "json"\nmodels = [{model = "./no"}]'
    )
    for flags, reason in (
        (["--config", config, "--port", 0], "there is no folder ./no"),
        (["--log-format", "json", "--max-loras", 0], "--max-loras"),
    ):
        ended = greenroom("serve", *flags)
        *_, last = map(json.loads, ended.stderr.splitlines())
        assert (ended.returncode, ended.stdout, last["level"], last["event"]) == (1, "", "error", "could not start")
        assert reason in last["reason"]
