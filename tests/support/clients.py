"""Runs another project's client in a process of its own, which may reach one server alone."""

import json
import os
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import PATIENCE

CLIENTS = Path(__file__).parents[1] / "clients"
# Telemetry, tracing and remote look-ups. Most clients read these as they are imported.
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "OLLAMA_NO_CLOUD": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


class Sandbox:
    """A home folder, and an environment with none of the user's keys or addresses.

    Python and Node are stopped at their sockets. Other programs are given a proxy that forwards
    nothing, which sees their requests for any host but loopback.
    """

    def __init__(self, home, url):
        self._home, self._url, self._log = home, url, home / "stray.log"

    def python(self, program, *arguments):
        done = self.run(sys.executable, CLIENTS / "programs" / program, *arguments)
        return json.loads(done.stdout.splitlines()[-1])

    def node(self, *arguments):
        return self.run("node", "--import", CLIENTS / "vercel" / "guard.js", *arguments).stdout

    def run(self, *line, status=0):
        with self.environment() as variables:
            done = subprocess.run(
                [*map(str, line)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                cwd=self._home,
                env=variables,
                timeout=PATIENCE,
            )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    @contextmanager
    def environment(self):
        """Gives the variables for a process, and then fails if it tried another address."""
        self._log.write_text("")
        with _logging_proxy(self._log) as proxy:
            yield QUIET | {
                **dict.fromkeys(("http_proxy", "https_proxy"), proxy),
                **dict.fromkeys(("SERVER_URL", "OLLAMA_HOST", "OLLAMA_API_BASE"), self._url),
                "OPENAI_BASE_URL": f"{self._url}/v1",
                "OPENAI_API_KEY": "none",
                "no_proxy": "127.0.0.1",
                "HOME": str(self._home),
                "OLLAMA_MODELS": str(self._home / "models"),
                "OMP_NUM_THREADS": "1",
                "PATH": os.environ["PATH"],
                "PYTHONPATH": str(CLIENTS / "guard"),
                "STRAY_LOG": str(self._log),
            }
        assert not (tried := self._log.read_text()), f"the client tried other addresses:\n{tried}"


@contextmanager
def _logging_proxy(log):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with log.open("ab") as file:
                file.write(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()
