"""Enough of the Hugging Face hub, on loopback, for its own client to download from."""

import hashlib
import json
import re
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPO = "owner/repo"
COMMIT = "c0ffee" + "0" * 34
EXTRAS = ["README.md", "onnx/model.onnx", "pytorch_model.bin", "original/consolidated.00.pth"]
EXTRAS += ["consolidated.safetensors", "tokenizer.model", "m-Q8_0.gguf"]


class MockHub(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit, self.files = COMMIT, {}  # of the main branch
        self.branches = {}  # the others: a commit and its files
        self.gated = self.down = self.damages = False
        self.lists_sizes = self.obeys_ranges = True
        self.hangs_up_after = None  # bytes of each file's response
        self.requests = 0
        self.downloads = []
        self.sent = Counter()  # bytes of each file

    def at(self, revision):
        branches = {"main": (self.commit, self.files)} | self.branches
        return (branches | {each[0]: each for each in branches.values()}).get(revision)


def publish(hub, folder):
    """Serves a folder among files that are not needed. Returns the folder's own."""
    own = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files = dict.fromkeys(EXTRAS, b"not needed") | own
    return own


def etag(name, data):
    """Text is kept in Git, and the rest in its large file storage."""
    if name.endswith((".json", ".md")):
        return hashlib.sha1(f"blob {len(data)}\0".encode() + data).hexdigest()
    return hashlib.sha256(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        hub.requests += 1
        if hub.down:
            return  # hangs up
        listing = re.fullmatch(rf"/api/models/{REPO}(?:/revision/(.+))?", path)
        file = re.fullmatch(rf"/{REPO}/resolve/([^/]+)/(.+)", path)
        if not (listing or file):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
            return
        commit, files = hub.at(unquote((listing or file)[1] or "main")) or (None, {})
        if not commit:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif listing:
            siblings = [
                {"rfilename": name, "size": len(data) if hub.lists_sizes else None}
                for name, data in files.items()
            ]
            body = {"id": REPO, "sha": commit, "siblings": siblings}
            self.reply(200, {}, json.dumps(body).encode())
        elif hub.gated:
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif (name := unquote(file[2])) in files:
            self.send_file(commit, name, files[name])
        else:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, commit, name, data):
        hub, status = self.server, 200
        headers = {"ETag": f'"{etag(name, data)}"', "X-Repo-Commit": commit}
        if hub.damages:
            data = data[:-1] + bytes([data[-1] ^ 1])
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and hub.obeys_ranges:
            start, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            status, data = 206, data[start : last + 1]
        if self.command == "GET":
            hub.downloads.append(name)
            hub.sent[name] += len(data[: hub.hangs_up_after])
        self.reply(status, headers, data, hub.hangs_up_after)

    def reply(self, status, headers, body=b"", most=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:most])

    def log_message(self, *args):
        pass
