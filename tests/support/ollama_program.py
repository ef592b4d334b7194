"""Runs the real Ollama on a free port, with a home and a store of its own and no cloud."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.support.server import PATIENCE, wait_for


class Ollama:
    """`with Ollama(folder) as ollama:` gives one that is ready. Without the program, it skips."""

    def __init__(self, home):
        self.program = shutil.which("ollama") or pytest.skip("needs the ollama program")
        self.home, self.store = home, home / "models"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.url = f"http://127.0.0.1:{free.getsockname()[1]}"
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_MODELS": str(self.store),
            "OLLAMA_HOST": self.url,
            "OLLAMA_NO_CLOUD": "1",
        }

    def __enter__(self):
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        with (self.home / "log").open("w") as log:
            command = [self.program, "serve"]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        try:
            wait_for(self._answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def create(self, name, modelfile):
        """Adds a model to the store. `FROM` must name a local file."""
        (path := self.home / "Modelfile").write_text(modelfile)
        command = [self.program, "create", name, "-f", path]
        subprocess.run(command, env=self.env, capture_output=True, timeout=PATIENCE, check=True)

    def _answers(self):
        assert self.process.poll() is None, (self.home / "log").read_text()
        with suppress(httpx.TransportError):
            return self.http.head("/").is_success
