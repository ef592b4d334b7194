"""Runs `treadle serve` in a process of its own."""

import os
import re
import subprocess
import threading
import time
from functools import cached_property

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import command_line

PATIENCE = 180  # seconds, on a busy machine


def wait_for(condition):
    """Polls for a condition's first true value. It is for states that no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Server:
    """`with Server("-m", folder) as server:` gives one that is ready, on a free port."""

    def __init__(self, *flags, key=None, env=None, descriptors=None):
        self.key, self.log = key, []
        self._log_grew, self._has_ended = threading.Condition(), False
        flags = ["--port", 0, "--threads", 1, *flags, *(["--api-key", key] if key else [])]
        limited = ["sh", "-c", f'ulimit -n {descriptors}; exec "$@"', "sh"] if descriptors else []
        self.process = subprocess.Popen(
            [*limited, *command_line("serve", *flags)],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self):
        try:
            self.url = self.logged(r"Serving on (\S+)")[1]
        except BaseException:
            self.process.kill()
            raise
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False
        )
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
        self._reader.join(PATIENCE)
        assert not any("Traceback" in line for line in self.log), "".join(self.log)

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", **self.client_options)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, **self.client_options)

    @property
    def client_options(self):
        return {"api_key": self.key or "none", "max_retries": 0, "timeout": PATIENCE}

    def logged(self, pattern, count=1):
        """Waits until the log has `count` matches, and gives the last of those."""

        def matches():
            return list(re.finditer(pattern, "".join(self.log)))

        with self._log_grew:
            self._log_grew.wait_for(lambda: self._has_ended or len(matches()) >= count, PATIENCE)
            assert len(matches()) >= count, "".join(self.log)
            return matches()[count - 1]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def is_idle(self):
        """Whether no request runs or waits, and every page is free."""
        busy = self.metric("treadle_requests_waiting") + self.metric("treadle_requests_running")
        return not busy and self.metric("treadle_pages_free") == self.metric("treadle_pages")

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                with self._log_grew:
                    self.log.append(line)
                    self._log_grew.notify_all()
        with self._log_grew:
            self._has_ended = True
            self._log_grew.notify_all()
