import fcntl
import os
import pty
import select
import signal
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from greenroom.gateway.cli.printable import printable
from tests.calls import call
from tests.commands import command
from tests.mock_openai import mock_openai
from tests.servers import GREENROOM, PATIENCE_S, greenroom, wait_until


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self.unread = fd, process, b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        """Returns what was shown before it."""
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], PATIENCE_S)[0], self.unread
            self.unread += os.read(self.fd, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def prompt(self):
        """Readline notices Ctrl-C only once it is asleep, waiting for a key."""
        before = self.expect("> ")
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING)
        return before


@contextmanager
def terminal(*arguments):
    def take_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    ours, theirs = pty.openpty()
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    with subprocess.Popen(
        [*GREENROOM, "chat", *arguments], **ends, env=environment, start_new_session=True, preexec_fn=take_terminal
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)


def say(handler, *deltas):
    handler.begin_stream()
    for delta in deltas:
        handler.event(delta=delta)
    handler.event("stop")


def count(handler):
    say(handler, {"content": f"answer {len(handler.server.bodies)}"})


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_of_several_models_the_first_that_generates_is_chosen():
    with mock_openai(count) as mock:
        mock.cards = [{"id": "vectors", "task": "embed"}, {"id": "words", "task": "generate"}, *mock.cards]
        command("chat", "--url", mock.url, stdin="Hi")
    assert [body["model"] for body in mock.bodies] == ["words"]


def test_in_a_terminal_ctrl_c_stops_only_the_answer_and_ctrl_d_leaves():
    hung_up = threading.Event()

    def respond(handler):
        if len(handler.server.bodies) > 1:
            return say(handler, {"reasoning": "hmm"}, {"content": "[bold]\x1b"}, {"content": "]0;title\x07\x9b2J\rend"})
        handler.begin_stream()
        handler.event(delta={"content": "Once upon"})
        with suppress(ConnectionError):
            handler.rfile.read()
        return hung_up.set()

    with mock_openai(respond) as mock, terminal("--url", mock.url) as screen:
        screen.prompt()
        screen.type("A story, café\n")
        screen.expect("Once upon")
        screen.type("\x03")
        assert "Stopped." in screen.prompt() and hung_up.wait(PATIENCE_S)
        screen.type("never mind")
        screen.expect("never mind")
        wait_until(lambda: psutil.Process(screen.process.pid).status() == psutil.STATUS_SLEEPING)
        screen.type("\x03")
        assert "Ctrl-D leaves" in screen.prompt()
        screen.type("Go onn\x7f\n")
        assert "\x1b[2mThinking: hmm\x1b[0m\r\n[bold]\\x1b]0;title\\x07\\x9b2Jend\r\n" in screen.prompt()
        screen.type("\x04")
        assert screen.process.wait(PATIENCE_S) == 0
    assert contents(mock.bodies[1]) == ["A story, café", "Once upon", "Go on"]


@pytest.mark.thorough
def test_a_model_of_its_own_answers_piped_lines_as_the_server_would(tiny_model, tiny_server):
    flags = ["--seed", 2, "--max-tokens", 12, "--system", "Be brief.", "--kv-cache-memory-bytes", "64M"]
    ended = greenroom("chat", tiny_model, *flags, input="One\r\n\r\nTwo")
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for question in ("One", "Two"):
        messages.append({"role": "user", "content": question})
        reply = call(tiny_server, "/v1/chat/completions", {"messages": messages, "seed": 2, "max_tokens": 12})
        messages.append(reply.json["choices"][0]["message"])
        expected += printable(messages[-1]["content"]) + "\n"
    assert (ended.returncode, ended.stdout) == (0, expected)
    assert "Cut short by --max-tokens" in ended.stderr


def test_a_full_context_is_explained_and_the_chat_goes_on(tiny_server):
    lines = ["#" * 1500, "#" * 1500, "/clear", "#" * 1500]
    ended = command("chat", "--port", tiny_server.port, "--max-tokens", 2, "--seed", 0, stdin="\n".join(lines))
    assert ended.stderr.count("maximum context length") == ended.stderr.count("/clear starts afresh") == 1
    assert (ended.code, ended.stderr.count("Cut short")) == (1, 2)


def test_commands_edit_the_history(monkeypatch):
    monkeypatch.setenv("GREENROOM_API_KEY", "secret,other")
    lines = ["/undo", "a", "b", "/retry", "/undo", "/system Be kind.", "/etc/hosts is?", "/clear", "/nope"]
    lines += ['"""', "/exit", "  two", '"""', "/exit", "never"]
    with mock_openai(count, key="secret") as mock:
        ended = command("chat", "--url", mock.url, stdin="\n".join(lines))
    assert list(map(contents, mock.bodies)) == [
        ["a"],
        ["a", "answer 1", "b"],
        ["a", "answer 1", "b"],
        ["Be kind.", "a", "answer 1", "/etc/hosts is?"],
        ["Be kind.", "/exit\n  two"],
    ]
    assert (ended.code, ended.stdout) == (0, "".join(f"answer {number}\n" for number in range(1, 6)))
    assert "There is no command /nope" in ended.stderr


def test_a_cut_stream_is_taken_up_where_it_ended_and_reasoning_stays_off_stdout():
    def respond(handler):
        if len(handler.server.bodies) == 1:
            return None
        if handler.headers["Last-Event-ID"] == "7":
            return say(handler, {"content": " world"})
        handler.begin_stream()
        return handler.event(delta={"reasoning_content": "hmm", "content": "Hello"}, id="7")

    with mock_openai(respond) as mock:
        assert command("chat", "--url", mock.url, stdin="Hi") == (0, "Hello world\n", "Thinking: hmm\n")


def test_a_wrong_key_or_address_is_one_line():
    with mock_openai(count, key="secret") as mock:
        assert "refused the API key" in command("chat", "--url", mock.url, "--api-key", "wrong").stderr
        assert "--url must look like" in command("chat", "--url", mock.url.replace("http", "ftp")).stderr
        assert "not both" in command("chat", "--url", mock.url, "--port", mock.server_port).stderr
