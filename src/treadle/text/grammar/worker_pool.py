"""Starts the processes of worker.py, and talks to them."""

import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

from treadle.errors import InputError, ResourceError
from treadle.text.grammar import worker as program

Spell = Callable[[bytes], list[int]]

_MOST_SPARE = 16
_LIGHT_SHARE = 0.1  # of the limits on compiling, within which nearly every grammar stays
_heavy = threading.BoundedSemaphore(2)  # heavier grammars take turns, to bound the memory
_OVERRUN = (
    f"it needs more than the limits of {program.MEMORY >> 20} MiB, {program.COMPILE_SECONDS:g} s "
    f"to compile, and {program.STEP_SECONDS:g} s for a token"
)


class WorkerDiedError(InputError):
    """A worker has ended, as the kernel makes it when a grammar overruns its limits."""


class GrammarWorker:
    """A process that lasts as long as this object. One thread at a time may ask it."""

    def __init__(self, channel: program.PickleSocket, spell: Spell) -> None:
        self.channel, self._spell, self._owner = channel, spell, os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process got it by a fork, so that the parent may still be using it."""
        return self._owner != os.getpid()

    def ask(self, *message: object) -> None:
        """Sends a question, once the last is answered. If the worker has ended, `answer` raises."""
        with suppress(OSError):
            self.channel.send(message)

    def answer(self, *, wait: bool) -> Any:
        """The answer to the last question or, unless `wait`, None if it has yet to come."""
        try:
            while wait or wait_for_any([self], 0):
                if not isinstance(answer := self.channel.recv(), bytes):
                    return answer
                self.channel.send(self._spell(answer))
        except (EOFError, OSError, UnpicklingError):
            raise WorkerDiedError(_OVERRUN) from None
        return None


def wait_for_any(workers: Iterable[GrammarWorker], seconds: float) -> bool:
    """Waits at most `seconds` for a worker to answer or end, and tells whether one has."""
    waiting = select.poll()
    for worker in workers:
        waiting.register(worker.channel, select.POLLIN)
    return bool(waiting.poll(1000 * seconds))


class GrammarWorkerPool:
    """Makes workers for one vocabulary. Any thread may call it."""

    def __init__(self, tokens: list[bytes], spell: Spell) -> None:
        self._tokens, self._spell = tokens, spell
        self._fork_server: _ForkServer | None = None
        self._lock = threading.Lock()
        self.spare: deque[GrammarWorker] = deque(maxlen=_MOST_SPARE)  # a new one takes milliseconds

    def compile(self, grammar: str | list[str]) -> tuple[GrammarWorker, Any]:
        """Compiles a grammar, and returns its worker and that worker's first answer."""
        with suppress(WorkerDiedError):
            if worker := self._take_spare():
                worker.ask(grammar, _LIGHT_SHARE)
            else:
                worker = self.start(grammar, _LIGHT_SHARE)
            return worker, worker.answer(wait=True)
        with _heavy:
            worker = self.start(grammar)
            return worker, worker.answer(wait=True)

    def _take_spare(self) -> GrammarWorker | None:
        with suppress(IndexError):
            worker = self.spare.pop()
            while (
                worker.is_inherited or worker.channel.fileno() < 0
            ):  # closed by a garbage collection
                worker = self.spare.pop()
            worker.ask()  # it drops its last grammar
            return worker
        return None

    def start(self, grammar: str | list[str], share: float = 1) -> GrammarWorker:
        """A new worker, which has begun to compile with this `share` of the limits."""
        try:
            with self._lock:
                server, self._fork_server = (
                    self._fork_server,
                    None,
                )  # an interrupted one is of no more use
                if server is None or server.process.poll() is not None:
                    server = _ForkServer(self._tokens)
                worker, self._fork_server = GrammarWorker(server.fork(), self._spell), server
        except OSError as error:
            reason = error.strerror or error
            raise ResourceError(f"cannot start a process to run grammars in: {reason}") from error
        worker.ask(grammar, share)
        return worker


class _ForkServer:
    """The process that workers are forked from. The engine's own is too large, and has threads."""

    def __init__(self, tokens: list[bytes]) -> None:
        self._control, theirs = _socket_pair()
        path = os.pathsep.join(map(str, filter(None, sys.path)))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", program.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path, "RUST_BACKTRACE": "0"},
                start_new_session=True,
            )
        weakref.finalize(self, _end, self.process)
        self._channel = program.PickleSocket(self._control)
        self._channel.send(tokens)
        self._wait()

    def fork(self) -> program.PickleSocket:
        ours, theirs = _socket_pair()
        channel = program.PickleSocket(ours)
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            self._wait()
        return channel

    def _wait(self) -> None:
        if not self._control.recv(1):
            raise OSError(f"it ended with status {self.process.wait()}")


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever the program's default timeout is
    return pair


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
