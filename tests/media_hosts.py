"""A web server on loopback that media URLs may name."""

import ssl
import subprocess
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.heard.append((self.path, self.headers))
        status, headers, body = self.server.pages.get(urlsplit(self.path).path, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body) if body is not None else self.server.closing.wait()

    def log_message(self, *arguments):
        pass


class MediaHost(ThreadingHTTPServer):
    """It has two names, 127.0.0.1 and localhost, so that a test can allow one and not the other."""

    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme = "https" if certificate else "http"
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.pages, self.heard, self.closing = {}, [], Event()

    def put(self, path, body=b"", status=200, host="127.0.0.1", **headers):
        """Returns the page's URL. A body of None never comes."""
        self.pages[path] = status, {name.replace("_", "-"): value for name, value in headers.items()}, body
        return f"{self.scheme}://{host}:{self.server_port}{path}"

    def paths(self):
        return [path for path, _ in self.heard]


def write_certificate(path):
    """A key, and a certificate for 127.0.0.1 that it has signed itself."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    names = ["-subj", f"/CN={path.stem}", "-addext", "subjectAltName=IP:127.0.0.1"]
    path.write_bytes(subprocess.run(["openssl", "req", "-x509", *key, *names], check=True, capture_output=True).stdout)
    return path


@contextmanager
def media_host(certificate=None):
    with MediaHost(certificate) as host:
        Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()
