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
from treadle.text.constraining import worker as program

Spell = Callable[[bytes], list[int]]

_MOST_SPARE = 16
_LIGHT_SHARE = 0.1  # of the limits on compiling, within which nearly every grammar stays
_heavy = threading.BoundedSemaphore(2)  # the others take turns, so that memory stays bounded
_OVERRUN = (
    f"it needs more than the limits of {program.MEMORY >> 20} MiB, {program.COMPILE_SECONDS:g} s "
    f"to compile, and {program.STEP_SECONDS:g} s for a token"
)


class OverrunError(InputError):
    """A worker has ended."""


class Worker:
    """A process that lasts as long as this object. One thread at a time may ask it."""

    def __init__(self, link: program.Link, spell: Spell) -> None:
        self.link, self._spell, self._owner = link, spell, os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Through a fork. The process that made it may still be talking to it."""
        return self._owner != os.getpid()

    def ask(self, *message: object) -> None:
        """One question at a time. If the worker has ended, `answer` says so."""
        with suppress(OSError):
            self.link.send(message)

    def answer(self, *, wait: bool) -> Any:
        """None if it has yet to come."""
        try:
            while wait or wait_for_any([self], 0):
                if not isinstance(answer := self.link.recv(), bytes):
                    return answer
                self.link.send(self._spell(answer))
        except (EOFError, OSError, UnpicklingError):
            raise OverrunError(_OVERRUN) from None
        return None


def wait_for_any(workers: Iterable[Worker], seconds: float) -> bool:
    """Whether one of them has spoken or ended."""
    waiting = select.poll()
    for worker in workers:
        waiting.register(worker.link, select.POLLIN)
    return bool(waiting.poll(1000 * seconds))


class Workers:
    """Makes workers for one vocabulary. Any thread may call it."""

    def __init__(self, tokens: list[bytes], spell: Spell) -> None:
        self._tokens, self._spell = tokens, spell
        self._parent: _Parent | None = None
        self._lock = threading.Lock()
        self.spare: deque[Worker] = deque(maxlen=_MOST_SPARE)  # a new one takes milliseconds

    def compile(self, grammar: str | list[str]) -> tuple[Worker, Any]:
        """A worker, and its first answer."""
        with suppress(OverrunError):
            if worker := self._take_spare():
                worker.ask(grammar, _LIGHT_SHARE)
            else:
                worker = self.start(grammar, _LIGHT_SHARE)
            return worker, worker.answer(wait=True)
        with _heavy:
            worker = self.start(grammar)
            return worker, worker.answer(wait=True)

    def _take_spare(self) -> Worker | None:
        with suppress(IndexError):
            worker = self.spare.pop()
            while worker.is_inherited or worker.link.fileno() < 0:  # closed by a garbage collection
                worker = self.spare.pop()
            worker.ask()  # it drops its last grammar
            return worker
        return None

    def start(self, grammar: str | list[str], share: float = 1) -> Worker:
        """A new worker, which has begun to compile."""
        try:
            with self._lock:
                parent, self._parent = self._parent, None  # an interrupted one is of no more use
                if parent is None or parent.process.poll() is not None:
                    parent = _Parent(self._tokens)
                worker, self._parent = Worker(parent.fork(), self._spell), parent
        except OSError as error:
            reason = error.strerror or error
            raise ResourceError(f"cannot start a process to run grammars in: {reason}") from error
        worker.ask(grammar, share)
        return worker


class _Parent:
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
        self._link = program.Link(self._control)
        self._link.send(tokens)
        self._wait()

    def fork(self) -> program.Link:
        ours, theirs = _socket_pair()
        link = program.Link(ours)
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            self._wait()
        return link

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
