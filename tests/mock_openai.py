"""A server that answers as a test tells it to, for what a real one won't do on demand."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._serve(lambda: self.reply({"data": self.server.cards}))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(self.body)
        self._serve(lambda: self.server.respond(self))

    def reply(self, document, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode() if document else b"")

    def refuse(self, status, message, **headers):
        self.reply({"error": {"message": message}}, status, **headers)

    def begin_stream(self):
        self.reply(None, Content_Type="text/event-stream")

    def event(self, finish_reason=None, id=None, **choice):
        data = json.dumps({"choices": [{"index": 0, "finish_reason": finish_reason, **choice}]})
        self.wfile.write(((f"id: {id}\r\n" if id else "") + f"data: {data}\r\n\r\n").encode())

    def log_message(self, *arguments):
        pass

    def _serve(self, respond):
        with suppress(ConnectionError):
            if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
                self.refuse(401, "Wrong key.")
            else:
                respond()


class Mock(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def mock_openai(respond, key=None):
    """`respond` gets the Handler of each POST. The server has a `url`, and the `bodies` that it has been sent."""
    with Mock(("127.0.0.1", 0), Handler) as server:
        server.respond, server.key, server.bodies = respond, key, []
        server.cards = [{"id": "mock"}]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
