"""`--log-format json`, for all the ways in which a process can say something."""

import json
import subprocess
import sys
from datetime import datetime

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
