"""A tokenizer that is built, and runs, in a process of its own.

The `tokenizers` library holds the GIL while it builds or frees a vocabulary, for as long as a
second. In the engine's process, that would stop every other model's replies.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any

from treadle.checkpoints import ModelFiles
from treadle.errors import ResourceError
from treadle.text.detokenizer import TokenBytes
from treadle.text.tokenizer import read_tokenizer
from treadle.text.tokenizer.base import Affixes, Codec, Tokenizer

_LEAST_VOCABULARY = 4096  # tokens. A smaller one is built in a few milliseconds
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as it; it.main()"


def process_bytes(vocab_size: int) -> int:
    """About the memory that such a process takes."""
    return 48 * 2**20 + 768 * vocab_size if vocab_size >= _LEAST_VOCABULARY else 0


def read_tokenizer_apart(files: ModelFiles, vocab_size: int) -> Tokenizer:
    """A model's tokenizer, whose process lasts as long as it does."""
    if vocab_size < _LEAST_VOCABULARY:
        return read_tokenizer(files)
    try:
        codec = ProcessCodec()
    except OSError:  # a machine may allow no more processes, and a pause is better than no model
        return read_tokenizer(files)
    # A copy of the files has none of them open.
    answer: tuple[Tokenizer, dict[str, Any]] = codec.ask("read", replace(files))
    tokenizer, facts = answer
    vars(codec).update(facts)
    tokenizer.codec = codec
    return tokenizer


class _Spellings:
    """Every token's spelling, in a form that is unpickled at once."""

    def __init__(self, codec: Codec) -> None:
        tokens = [codec.id_to_token(token_id) for token_id in range(codec.size)]
        self._text, self._starts = "".join(tokens), array("q", [0, *accumulate(map(len, tokens))])

    def __call__(self, token_id: int) -> str:
        if token_id + 1 >= len(self._starts):  # a model may have more ids than its tokenizer
            return ""
        return self._text[self._starts[token_id] : self._starts[token_id + 1]]


class ProcessCodec:
    """Has the process encode. What a reply needs for each token is kept here."""

    size: int
    affixes: Affixes
    controls: dict[str, int]
    exact_bytes: TokenBytes | None
    strips_space: bool
    _spellings: _Spellings

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._idle: deque[Connection] = deque()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
                    stdin=theirs.fileno(),
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C would end it while it starts
                )
            except OSError:
                self._control.close()
                raise
        weakref.finalize(self, _end, self._control, self._process)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def encode(self, text: str) -> list[int]:
        return list(self.ask("encode", text))

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        return list(self.ask("encode_parts", list(parts)))

    def decode(self, token_ids: list[int]) -> str:
        if self.exact_bytes is None:
            return str(self.ask("decode", token_ids))
        text = b"".join(map(self.exact_bytes.__getitem__, token_ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_space else text

    def token_bytes(self, token_id: int) -> bytes:
        return (self._all_bytes if self.exact_bytes is None else self.exact_bytes)[token_id]

    def id_to_token(self, token_id: int) -> str:
        return self._spellings(token_id)

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self.ask("token_to_id", token)
        return token_id

    def ask(self, *question: object) -> Any:
        """Each caller at a time has its own connection, so a long text holds up no short one."""
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                ours, theirs = socket.socketpair()
                connection = Connection(ours.detach())
                with theirs:
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
            connection.send(question)
            answer = connection.recv()
        except (EOFError, OSError) as error:
            raise ResourceError(f"the tokenizer's process does not answer: {error!r}") from None
        self._idle.append(connection)
        if isinstance(answer, Exception):
            raise answer
        return answer

    @cached_property
    def _all_bytes(self) -> list[bytes]:
        return list(self.ask("all_bytes"))


def _end(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    process.kill()
    process.wait()


class _Answers:
    """The process's side of the questions. Those that it lacks are the codec's own."""

    _codec: Codec

    def read(self, files: ModelFiles) -> tuple[Tokenizer, dict[str, Any]]:
        tokenizer = read_tokenizer(files)
        codec = self._codec = vars(tokenizer).pop("codec")
        spellings = _Spellings(codec)
        exact = None if codec.exact_bytes is None else codec.exact_bytes.spelled_by(spellings)
        facts = {
            key: getattr(codec, key) for key in ("size", "affixes", "controls", "strips_space")
        }
        return tokenizer, facts | {"exact_bytes": exact, "_spellings": spellings}

    def all_bytes(self) -> list[bytes]:
        return [self._codec.token_bytes(token_id) for token_id in range(self._codec.size)]

    def serve(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            while True:
                name, *arguments = connection.recv()
                try:
                    answer = (getattr(self, name, None) or getattr(self._codec, name))(*arguments)
                except Exception as error:  # the caller raises it
                    answer = error
                connection.send(answer)
                del answer, arguments


def main() -> None:
    """Serves each connection that comes over the socket on standard input, until that closes."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a server drains after these
        signal.signal(number, signal.SIG_IGN)
    control, answers = socket.socket(fileno=0), _Answers()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        serve = partial(answers.serve, Connection(descriptors[0]))
        threading.Thread(target=serve, daemon=True).start()
    os._exit(0)
