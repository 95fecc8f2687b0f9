"""Answers at the port until there is a gateway, which may take hours of downloading: alive, and not yet ready."""

import json
import socket
import ssl
import threading
import time
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import BaseServer, ThreadingTCPServer
from typing import Any

from greenroom.actors.runtime.threads import start_deaf_thread
from greenroom.messages.cast import STARTING

LIVENESS_PATH = "/livez"
ALIVE = {"status": "alive"}

_NOT_YET = {"error": {"message": STARTING, "type": "service_unavailable_error", "param": None, "code": None}}
_MOST_THREADS = 64
_PATIENCE_S = 2.0
_POLL_S = 0.01


class Usher(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        """It answers until `shutdown`, which leaves the listener open."""
        BaseServer.__init__(self, listener.getsockname(), _Visit)
        self.socket = listener
        self._tls = tls
        start_deaf_thread(partial(self.serve_forever, _POLL_S))

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return threading.active_count() < _MOST_THREADS


class _Visit(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = _PATIENCE_S

    def handle(self) -> None:
        with suppress(OSError):
            self.handle_one_request()
            self._hear_out()

    def _answer(self) -> None:
        alive = self.path.partition("?")[0] == LIVENESS_PATH
        body = json.dumps(ALIVE if alive else _NOT_YET, separators=(",", ":")).encode()
        self.send_response_only(HTTPStatus.OK if alive else HTTPStatus.SERVICE_UNAVAILABLE)
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body)), "Connection": "close"}
        for name, value in (headers if alive else {**headers, "Retry-After": "1"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_DELETE = do_OPTIONS = _answer

    def _hear_out(self) -> None:
        """Closing with a body unread would reset the connection, and the client would lose the answer."""
        self.connection.shutdown(socket.SHUT_WR)
        deadline_s = time.monotonic() + _PATIENCE_S
        while self.connection.recv(1 << 20) and time.monotonic() < deadline_s:
            pass

    def log_message(self, format: str, *args: Any) -> None:
        """It would quote what the client sent."""
