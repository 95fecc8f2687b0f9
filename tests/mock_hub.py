"""A local stand-in for the Hugging Face hub, with as much of its API as a download uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
GATED = "gated/model"


@contextmanager
def mock_hub(models, cache_folder, stalled=None):
    """`models` maps names to folders. The download of the file named `stalled` never begins. A range is no download."""
    downloads, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            found = re.match(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?", path)
            name, kind, revision, file = found.groups() if found else [None] * 4
            if name == GATED:
                self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
            elif name not in models:
                self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif revision not in (None, "main", COMMIT):
                self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            elif kind == "resolve":
                self.send_file(models[name] / file)
            else:
                self.answer(200, json.dumps(_listing(name, models[name], as_tree=kind == "tree")).encode(), {})

        do_HEAD = do_GET

        def send_file(self, path):
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.answer(206, path.read_bytes()[int(asked[1]) : int(asked[2]) + 1], {})
                return
            if self.command == "GET":
                downloads.append(path.name)
                if path.name == stalled:
                    over.wait()
                    return
            self.answer(200, path.read_bytes(), {"X-Repo-Commit": COMMIT, "ETag": f'"{_digest(path)}"'})

        def answer(self, status, data, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(cache_folder),
            "HF_HUB_CACHE": str(cache_folder / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield SimpleNamespace(environment=environment, downloads=downloads)
        finally:
            over.set()
            server.shutdown()


def _digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


def _listing(name, folder, *, as_tree):
    files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
    if as_tree:
        return [
            {"type": "file", "path": path, "size": x.stat().st_size, "oid": _digest(x)} for path, x in files.items()
        ]
    return {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
