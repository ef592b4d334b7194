"""Runs markdown_tree.py in a process of its own, which starts when it is first needed.

Parsing is pure Python and regular expressions. In a thread it would hold the GIL, which the event
loop and the engine need for every token.
"""

import asyncio
import json
import subprocess
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from treadle.server.api_error import ApiError

MAX_TEXT_BYTES = 2**18
MAX_WAITING = 16  # a tab asks for one text at a time
_PROGRAM = Path(__file__).with_name("markdown_tree.py")


class MarkdownWorker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "treadle-markdown")  # only waits on the pipes
        self._process: subprocess.Popen[bytes] | None = None
        self._end_process: Callable[[], object] = lambda: None
        self._waiting = 0

    async def parse(self, text: str) -> bytes:
        """Gives the text's tree, as JSON."""
        if self._waiting >= MAX_WAITING:
            raise ApiError(f"{MAX_WAITING} texts are waiting to be parsed", 429)
        self._waiting += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(self._exchange, text))
        finally:
            self._waiting -= 1

    def _exchange(self, text: str) -> bytes:
        process = self._running_process()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(text).encode() + b"\n")
            process.stdin.flush()
        tree = process.stdout.readline()
        if not tree.endswith(b"\n"):
            self._end_process()
            raise ApiError("the Markdown parser has ended, and will be started again", 503)
        return tree

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", _PROGRAM],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # out of Ctrl-C's reach: it ends when its input does
                )
            except OSError as error:
                raise ApiError(f"the Markdown parser cannot start: {error}", 501) from None
            self._end_process = weakref.finalize(self, _end, self._process)
        return self._process


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # which closes the pipes, and waits
        process.kill()
