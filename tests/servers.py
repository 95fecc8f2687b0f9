"""Real `greenroom serve` processes for tests."""

import copy
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import openai
import psutil

from greenroom.actors.runtime.prctl import signal_when_parent_dies
from greenroom.gateway.cli.connection import connect
from greenroom.gateway.cli.documents import unpack
from greenroom.messages.cast import Actor
from greenroom.messages.control import Done, Inspect, ListProcesses, Processes, Swap

ROOT = Path(__file__).resolve().parent.parent
GREENROOM = (sys.executable, "-P", "-m", "greenroom")
FIVE = tuple(actor.value for actor in Actor if actor is not Actor.GATEWAY)
ONE_THREAD = ("--threads", 1)  # A tiny model gives a second too little work, and it spins on the other worker's core.
PATIENCE_S = 120.0  # Only a failing test waits this long.
_READY = re.compile(r'(?:^Ready .* |"event": "ready".*"url": ")(\w+://\S*:(\d+))[."]', re.MULTILINE)
_RUN_FOLDER = re.compile(r"/greenroom-\d+-\w{8}$")


def wait_until(condition, what="the condition", timeout_s=PATIENCE_S):
    """Returns the first true value of `condition()`. `what` may be a function, to describe things as they ended."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"waited {timeout_s} s for {what() if callable(what) else what}"
        time.sleep(0.01)
    return value


def greenroom(*arguments, cwd=ROOT, **options):
    """Runs a command to its end, and returns a `CompletedProcess` with its output as text."""
    command = [*GREENROOM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, cwd=cwd, **options)


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self.pid = process.pid
        self.url = self.port = self.model = None  # Known once it is ready.
        self._log_path = log_path
        self._label = self._replica = None
        self._rank = 0

    @property
    def log(self):
        """All that it has written to stdout and stderr."""
        return self._log_path.read_text(errors="replace")

    def of(self, model):
        """One model of a server that has several, to be treated as a server of its own."""
        view = copy.copy(self)
        view.model = view._label = model
        return view

    def replica(self, number):
        """One of a model's replicas, to be looked into as if it were the only one."""
        view = copy.copy(self)
        view._replica = number
        return view

    def rank(self, number):
        """The server with another of its ranks for its executor."""
        view = copy.copy(self)
        view._rank = number
        return view

    def client(self, **options):
        return openai.OpenAI(**self._client_options() | options)

    def async_client(self, **options):
        return openai.AsyncOpenAI(**self._client_options() | options)

    def cli(self, *arguments, **options):
        """Runs `greenroom ARGUMENTS --port PORT`."""
        return greenroom(*arguments, "--port", self.port, **options)

    def rows(self):
        """What `ps` shows, by name: the actors, their understudies and standbys, and the supervisor."""
        with connect(self.port) as server:
            rows = server.ask(ListProcesses(), Processes, PATIENCE_S).rows
        own = (row for row in rows if row.model in (None, self._label) and row.replica in (None, self._replica))
        return {row.actor: row for row in own if row.rank in (None, self._rank)}

    def pids(self):
        return {actor: row.pid for actor, row in self._cast().items()}

    def restarts(self):
        return {actor: row.restarts for actor, row in self._cast().items()}

    def kill(self, actor, number=signal.SIGKILL):
        """Signals the process that `ps` lists by that name, and returns its pid once it has been reaped."""
        pid = wait_until(lambda: self.rows().get(actor), f"a running {actor}").pid
        os.kill(pid, number)
        wait_until(lambda: not psutil.pid_exists(pid), f"the end of the {actor}")
        return pid

    def swap(self, actor, implementation=None):
        """Like `greenroom swap` in the repository's root. A refusal is a CommandError."""
        with connect(self.port) as server:
            server.ask(Swap(Actor(actor), implementation, (str(ROOT),), self._label, self._replica), Done, PATIENCE_S)

    def health(self):
        return self.request("/health")[0]

    def probes(self):
        """The statuses of liveness and of readiness."""
        return self.request("/livez")[0], self.request("/readyz")[0]

    def request(self, path, body=None, headers=None):
        """A GET, or a POST of `body` as JSON. Returns the status and the text."""
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE_S)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def state(self, actor):
        """The `state` that `greenroom inspect` shows."""
        return self.snapshot(actor)["state"]

    def snapshot(self, actor):
        self._cast()
        with connect(self.port) as server, server.mailbox() as (address, inbox):
            server.ask(Inspect(Actor(actor), address, self._label, self._replica), Done, PATIENCE_S)
            assert inbox.poll(PATIENCE_S * 1000), f"the {actor} did not answer"
            return unpack(inbox.recv())

    def wait_until_idle(self, timeout_s=PATIENCE_S):
        """Fails unless every actor comes to hold no request. The KV manager's count is of those that own pages."""

        def held():
            return {actor: row.queue_depth for actor, row in self._cast().items() if row.queue_depth}

        wait_until(lambda: not held(), lambda: f"the actors to let go of their requests: {held()}", timeout_s)

    def wait_until_ready(self):
        def announcement():
            assert self.process.poll() is None, f"the server did not start:\n{self.log}"
            return _READY.search(self.log)

        found = wait_until(announcement, "the server to be ready")
        self.url, self.port = found[1], int(found[2])

    def processes(self):
        """Every live process of this server, orphans included: they share the session that it was started in."""
        found = []
        for pid in psutil.pids():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) == self.pid and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def run_folder(self):
        """Where its sockets are, which its understudies are told on their command lines."""

        def arguments():
            with suppress(psutil.Error):
                return [word for process in self.processes() for word in process.cmdline() if _RUN_FOLDER.search(word)]

        return Path(wait_until(arguments, "an understudy")[0])

    def stop(self, number=signal.SIGINT):
        """Returns the exit code."""
        self.process.send_signal(number)
        return self.process.wait(PATIENCE_S)

    def _cast(self):
        rows = wait_until(lambda: (rows := self.rows()).keys() >= set(Actor) and rows, "a whole cast")
        return {actor.value: rows[actor] for actor in Actor}

    def _client_options(self):
        return {"base_url": f"{self.url}/v1", "api_key": "unused", "max_retries": 0, "timeout": PATIENCE_S}


@contextmanager
def start(model, *flags, program=GREENROOM, env=None):
    """Like `serve`, but doesn't wait for the server to be ready. Of a flag given twice, the later counts.

    `model` is None if the flags have a --config.
    """
    cache = [] if model is None or "--gpu-memory-utilization" in flags else ["--kv-cache-memory-bytes", "512M"]
    flags = ["--port", "0", *cache, *map(str, flags)]
    with tempfile.NamedTemporaryFile("ab", prefix="greenroom-test-", suffix=".log") as log:
        process = subprocess.Popen(
            [*program, "serve", *([] if model is None else [str(model)]), *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
            start_new_session=True,
            preexec_fn=_prepare_server_process,
        )
        server = Server(process, Path(log.name))
        server.model = flags[flags.index("--served-model-name") + 1] if "--served-model-name" in flags else str(model)
        try:
            yield server
            files = _files_held(server)
            killed = server.stop() == -signal.SIGKILL  # Then the children take a moment to notice.
            wait_until(lambda: not server.processes(), lambda: f"the end of {server.processes()}", 30 if killed else 0)
            assert not [file for file in files if file.exists()], "the server left files behind"
        except BaseException:
            print(f"The server's log ends:\n{server.log[-8000:]}", file=sys.stderr)
            raise
        finally:
            with suppress(subprocess.TimeoutExpired):
                server.stop()
            for left in server.processes():
                with suppress(psutil.NoSuchProcess):
                    left.kill()
            process.wait()


@contextmanager
def serve(model, *flags, env=None):
    """A ready server on a free port. After the block it must leave no process, socket or shared memory behind."""
    with start(model, *flags, env=env) as server:
        server.wait_until_ready()
        folder = server.run_folder()
        yield server
    assert not folder.exists(), "the server left its sockets behind"


def _prepare_server_process():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # As nohup's do this.
    signal_when_parent_dies(signal.SIGINT)


def _files_held(server):
    """Named shared memory and the folder of sockets. The arena has no name, so it goes with the last process."""
    files = set()
    for process in server.processes():
        with suppress(OSError, psutil.Error):
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            files.update(map(Path, re.findall(r"/dev/shm/\S+", maps)))
            files.update(Path(word) for word in process.cmdline() if _RUN_FOLDER.search(word))
    return files
