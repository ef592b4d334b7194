"""Enough of the Hugging Face hub, on loopback, for its own client to download from."""

import hashlib
import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPO = "owner/repo"
COMMIT = "c0ffee" + "0" * 34


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.gated = self.down = False
        self.lists_sizes = True
        self.requests = 0
        self.downloads = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests += 1
        name = path.removeprefix(f"/{REPO}/resolve/{COMMIT}/").removeprefix(
            f"/{REPO}/resolve/main/"
        )
        if hub.down:
            return  # hangs up
        if path == f"/api/models/{REPO}":
            siblings = [
                {"rfilename": name, "size": len(data) if hub.lists_sizes else None}
                for name, data in hub.files.items()
            ]
            self.reply(200, json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.gated:
            self.reply(401, error="GatedRepo")
        elif name in hub.files:
            if self.command == "GET":
                hub.downloads.append(name)
            self.reply(200, hub.files[name])
        else:
            self.reply(401, error="RepoNotFound")

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *args):
        pass
