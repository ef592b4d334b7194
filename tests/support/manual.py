"""Reads the manual's code blocks, and runs them as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# An excuse holds for the next block.
_PARTS = re.compile(
    r"^<!-- not run: (.+?) -->$|^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    language: str
    code: str  # after a blank line for each line above it, so that errors name the page's lines
    excuse: str | None


def blocks(page):
    text, found, excuse = page.read_text("utf-8"), [], None
    for part in _PARTS.finditer(text):
        if not part[1]:
            found.append(
                Block(part[2], "\n" * text.count("\n", 0, part.start(3)) + part[3], excuse)
            )
        excuse = part[1]
    assert not excuse, f"{page.name} ends with an excuse for no block"
    return found


def runnable(page):
    return [b for b in blocks(page) if b.language in ("sh", "python") and not b.excuse]


def shell_commands(code):
    """The words of each simple command."""
    for line in code.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word not in (";", "&&", "||", "|", "&", ">", "<"):
                words.append(word)
            elif words:
                yield words
                words = []


class Reader:
    """Works in one folder, offline. A server takes a free port, which then stands for 8000."""

    def __init__(self, folder):
        self._folder, self._port = folder, None
        programs = folder / ".bin"
        programs.mkdir()
        for name, module in {"treadle": "-m treadle", "python": ""}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {module} "$@"\n')
            (programs / name).chmod(0o755)
        (folder / ".curlrc").write_text("fail\n")  # an HTTP error is then a failure
        self._environment = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "CURL_HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
            "TREADLE_PORT": "0",
            "no_proxy": "*",
        }

    def follow(self, found):
        """Runs the shell blocks, and then the Python blocks as one program. Gives their output."""
        output = ""
        with ExitStack() as servers:
            for block in (block for block in found if block.language == "sh"):
                for code in re.split(r"^(treadle serve\b.*)", block.code, flags=re.MULTILINE):
                    if code.startswith("treadle serve"):
                        self._port = servers.enter_context(self._serving(code))
                    else:
                        output += self._run("bash", "-e", "-o", "pipefail", "-c", code)
            program = ""
            for block in (block for block in found if block.language == "python"):
                program += block.code[program.count("\n") :]
            return output + self._run("python", "-c", program)

    def _run(self, *line):
        *line, code = line
        if ":8000" in code:
            assert self._port, "the page calls a server that it has not started"
            code = code.replace(":8000", f":{self._port}")
        done = subprocess.run(
            [*line, code],
            input="What is the capital of France?\n",  # for `treadle chat`
            capture_output=True,
            encoding="utf-8",
            cwd=self._folder,
            env=self._environment,
            timeout=900,
        )
        assert done.returncode == 0, f"{code.strip()}\n\n{done.stderr}"
        return done.stdout

    @contextmanager
    def _serving(self, command):
        assert not re.search("--host|--port|--ray", command), "only a free loopback port will do"
        log = self._folder / "server.log"
        with log.open("w") as output:
            server = subprocess.Popen(
                ["bash", "-c", f"exec {command}"],
                stderr=output,
                cwd=self._folder,
                env=self._environment,
            )
        try:
            for _ in range(3000):
                if ready := re.search(r"Serving on http://127\.0\.0\.1:(\d+)\n", log.read_text()):
                    break
                with suppress(subprocess.TimeoutExpired):
                    server.wait(0.1)
                    break
            assert ready, log.read_text()
            yield int(ready[1])
        finally:
            server.kill()
            server.wait()
