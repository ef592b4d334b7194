"""Starts the processes of worker.py, and talks to them."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

from treadle.errors import InputError, ResourceError
from treadle.text.constraining import worker as program

Spell = Callable[[bytes], list[int]]

_LIGHT_SHARE = 0.1  # of the limits on compiling, within which nearly every grammar stays
_heavy = threading.BoundedSemaphore(2)  # the others take turns, so that memory stays bounded
_OVERRUN = (
    f"it needs more than the limits of {program.MEMORY >> 20} MiB, {program.COMPILE_SECONDS:g} s "
    f"to compile, and {program.STEP_SECONDS:g} s for a token ({program.MEAN_STEP_SECONDS:g} s on "
    "average)"
)


class OverrunError(InputError):
    """A worker has ended."""


class Worker:
    """A process that lasts as long as this object. One thread at a time may ask it."""

    def __init__(self, link: program.Link, spell: Spell) -> None:
        self._link, self._spell = link, spell
        self.has_failed = self.is_worn = False
        self.ended: deque[int] = deque()  # replies that it has yet to forget

    @property
    def is_gone(self) -> bool:
        return self.has_failed or self._link.poll()  # it never speaks first

    def ask(self, *message: object) -> Any:
        self.has_failed = True  # unless the whole answer is read
        try:
            self._link.send(message)
            while isinstance(answer := self._link.recv(), bytes):
                self._link.send(self._spell(answer))
        except (EOFError, OSError, UnpicklingError):
            raise OverrunError(_OVERRUN) from None
        self.has_failed = False
        return answer


class Workers:
    """Makes workers for one vocabulary. Any thread may call it."""

    def __init__(self, tokens: list[bytes], spell: Spell) -> None:
        self._tokens, self._spell = tokens, spell
        self._parent: _Parent | None = None
        self._lock = threading.Lock()

    def start(self, grammar: str | list[str], *, may_wait: bool) -> tuple[Worker, Any]:
        """A new worker, and its first answer."""
        if not may_wait:
            return self._start(grammar, 1)
        try:
            return self._start(grammar, _LIGHT_SHARE)
        except OverrunError:
            with _heavy:
                return self._start(grammar, 1)

    def _start(self, grammar: str | list[str], share: float) -> tuple[Worker, Any]:
        try:
            with self._lock:
                parent, self._parent = self._parent, None  # an interrupted one is of no more use
                if parent is None or parent.process.poll() is not None:
                    parent = _Parent(self._tokens)
                worker, self._parent = Worker(parent.fork(), self._spell), parent
        except OSError as error:
            reason = error.strerror or error
            raise ResourceError(f"cannot start a process to run grammars in: {reason}") from error
        return worker, worker.ask(grammar, share)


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
