"""An engine in a program of its own, which ends in every way that programs do."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.servers import PATIENCE_S, wait_until

OPENING = """
import os, signal, sys
from greenroom import Engine, EngineError, SamplingParams
signal.signal(signal.SIGINT, signal.default_int_handler)
SHORT, ENDLESS = SamplingParams(max_tokens=4, ignore_eos=True, seed=0), SamplingParams(n=64, ignore_eos=True)
"""


@contextmanager
def script(code, model):
    """Afterwards none of its processes or files may be left."""
    with tempfile.TemporaryDirectory() as temporary:
        command = [sys.executable, "-u", "-c", OPENING + textwrap.dedent(code), model]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"TMPDIR": temporary}
        with subprocess.Popen(command, **pipes, text=True, env=environment, start_new_session=True) as process:
            try:
                yield process
                process.wait(PATIENCE_S)
                wait_until(lambda: not processes_with(temporary), "every process to end")
                assert not list(Path(temporary).glob("greenroom-*"))
            finally:
                process.kill()


def processes_with(temporary):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.environ().get("TMPDIR") == temporary else []
    return found


def test_a_script_outlives_ctrl_c_and_a_fork_and_leaves_nothing_when_it_crashes(tiny_model):
    code = """
        template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>\\n{% endif %}"
        engine = Engine(sys.argv[1], max_num_queued_reqs=64, chat_template=template, reasoning_parser="deepseek_r1")
        calm = engine.generate("Hi", SHORT)
        try:
            engine.generate(["Hi"] * 500, ENDLESS)
        except KeyboardInterrupt:
            print("interrupted")
        if not os.fork():
            try:
                engine.generate("Hi")
            except EngineError as error:
                print("fork" in str(error))
            sys.exit()
        os.wait()
        print(engine.generate("Hi", SHORT) == calm)
        chunks = list(engine.stream_chat([{"role": "user", "content": "Hi"}], SHORT))
        output = chunks[-1].result.outputs[0]
        print("".join(chunk.reasoning for chunk in chunks) == output.reasoning != output.text == "")
        raise RuntimeError("the script's own fault")
    """
    with script(code, tiny_model) as process:
        shown = ""
        while "/500" not in shown:  # The progress bar, so the call is under way.
            shown += (more := process.stderr.read(1))
            assert more, shown
        os.killpg(process.pid, signal.SIGINT)
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert stdout.split() == ["interrupted", "True", "True", "True"], stderr
    assert stderr.count("Traceback") == 1 and stderr.endswith("the script's own fault\n")


@pytest.mark.thorough
def test_a_killed_script_leaves_nothing_though_its_fork_lives_on(tiny_model):
    code = """
        engine = Engine(sys.argv[1])
        stream = engine.stream(["Hi"] * 50, ENDLESS)
        next(stream)
        if not os.fork():
            print("streaming")
            sys.stdin.read()
            os._exit(0)
        signal.pause()
    """
    with script(code, tiny_model) as process:
        assert process.stdout.readline() == "streaming\n"
        (supervisor,) = [c for c in psutil.Process(process.pid).children() if os.getsid(c.pid) == c.pid]
        actors = supervisor.children()
        process.kill()
        wait_until(lambda: not any(actor.is_running() for actor in actors), "the actors to end")
        process.stdin.close()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_script_that_ends_while_the_model_loads_leaves_nothing(tiny_model, number):
    with script("Engine(sys.argv[1]); signal.pause()", tiny_model) as process:
        wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) > 3, "the actors to start")
        os.killpg(process.pid, number)
        assert process.wait(PATIENCE_S) == -number


@pytest.mark.thorough
def test_calls_fail_and_do_not_hang_when_the_supervisor_is_killed(tiny_model):
    code = """
        import psutil
        engine = Engine(sys.argv[1])
        stream = engine.stream(["Hi"] * 500, ENDLESS)
        next(stream)
        psutil.Process().children()[0].kill()
        for call in (lambda: list(stream), lambda: engine.generate("Hi")):
            try:
                call()
            except EngineError as error:
                print(error)
    """
    with script(code, tiny_model) as process:
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert stdout == "The engine has stopped: its supervisor has gone.\n" * 2, stderr


def test_importing_the_package_imports_nothing_heavy_and_the_api_no_torch():
    code = """if True:
        import sys, greenroom
        assert "msgspec" not in sys.modules
        from greenroom import *
        assert Engine.__name__ in dir(greenroom) and not {"torch", "transformers"} & sys.modules.keys()
    """
    assert subprocess.run([sys.executable, "-P", "-c", code], timeout=PATIENCE_S).returncode == 0
