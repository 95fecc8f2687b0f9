"""Real fronts and nodes with no Ray, and a TCP proxy to put between them."""

import json
import math
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

from greenroom.actors.runtime.cluster import KEY_VARIABLE
from tests.servers import ONE_THREAD, ROOT, start

KEY = "the key of a fleet that only tests have"
_PROGRAM = (sys.executable, "-P", str(ROOT / "tests" / "fleet_main.py"))


@contextmanager
def nodes(count, model, *flags, roles=()):
    """They start side by side. Each is a `Server` whose `url` is its address."""
    env = {KEY_VARIABLE: KEY, "FLEET_NODES": "[]"}
    with ExitStack() as stack:
        envs = [env | {"FLEET_ROLE": role} for role in roles] or [env] * count
        started = [start(model, *ONE_THREAD, *flags, env=env, program=_PROGRAM) for env in envs]
        started = [stack.enter_context(node) for node in started]
        for node in started:
            node.wait_until_ready()
        yield started


@contextmanager
def front(addresses, model, *flags):
    env = {KEY_VARIABLE: KEY, "FLEET_NODES": json.dumps(addresses)}
    with start(model, *flags, env=env, program=_PROGRAM) as server:
        server.wait_until_ready()
        yield server


class Proxy:
    """To a port of this machine. It keeps all that passes."""

    def __init__(self, port):
        self.passed = bytearray()
        self._cut_at = math.inf
        self._port = port
        self._whole = threading.Event()
        self._whole.set()
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_cut(self):
        return not self._whole.is_set()

    def cut_after(self, size_bytes):
        """Then nothing passes and no connection ends, as when a cable is pulled."""
        self._cut_at = len(self.passed) + size_bytes

    def heal(self):
        """What was under way arrives now."""
        self._cut_at = math.inf
        self._whole.set()

    def reset(self):
        """Ends every connection, and loses what is under way."""
        sockets, self._sockets = self._sockets, []
        _shut(*sockets)

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.reset()
        self.heal()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            self._sockets += near, far
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (back := threading.Thread(target=self._copy, args=(far, near), daemon=True)).start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 12):
                self._whole.wait()
                sink.sendall(data)
                self.passed += data
                if len(self.passed) > self._cut_at:
                    self._cut_at = math.inf
                    self._whole.clear()
        self._whole.wait()
        _shut(source, sink)


def _shut(*sockets):
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
