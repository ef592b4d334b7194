"""Reads standard input, without hanging on a pipe that nothing will write to.

A silent pipe may have a slow program behind it, or a caller that has merely left it open. They
differ in who holds the pipe: a shell keeps neither end of a pipeline's, and a caller keeps its own.
"""

import os
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treadle.cli.terminal import complain, say
from treadle.errors import InputError
from treadle.system.textfiles import decode_text

NAME = "standard input"
_MOST_BYTES = 2**26  # of a prompt: some ten million tokens
BRIEF_SECONDS = 2.0  # of silence, where nothing suggests that text will come
LONG_SECONDS = 15.0  # of silence, where text has begun or a script is being piped into
_PROCESSES = Path("/proc")


def is_redirected() -> bool:
    """Whether standard input is a file, a pipe or a socket, and not a terminal or /dev/null."""
    try:
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except (AttributeError, OSError, ValueError):  # closed, or with no descriptor
        return False


def read_bytes(most: int = -1) -> bytes:
    if sys.stdin is None:
        raise InputError(f"{NAME} is closed")
    return sys.stdin.buffer.read(most)


def read_text() -> str:
    """All of standard input, however long its end takes to come."""
    return _as_prompt(read_bytes(_MOST_BYTES + 1))


def read_if_piped() -> str:
    """Any text that was piped in beside a prompt. It warns if it may have passed over some."""
    if not is_redirected():
        return ""
    if sys.stdin.seekable() and os.lseek(0, 0, os.SEEK_CUR):  # as in `while read ... done < file`
        complain(f"{NAME} is passed over, as another program is part of the way through it")
        return ""
    data = bytearray()
    while len(data) <= _MOST_BYTES and _wait_for_data(has_begun=bool(data)):
        if not (chunk := os.read(0, 2**20)):
            break
        data += chunk
    return _as_prompt(bytes(data))


def has_unread_text() -> bool:
    """Whether a pipe holds text that nothing waited for."""
    if not is_redirected() or sys.stdin.seekable():
        return False
    return _is_ready(0) and bool(os.read(0, 2**12).strip())


def _as_prompt(data: bytes) -> str:
    if len(data) > _MOST_BYTES:
        raise InputError(f"{NAME} holds over {_MOST_BYTES >> 20} MiB, which no context does")
    return decode_text(data, NAME).rstrip("\n")


def _wait_for_data(has_begun: bool) -> bool:
    """Whether more text, or the end, came in time."""
    if _is_ready(BRIEF_SECONDS):
        return True
    seconds = _timeout(has_begun)
    if seconds != BRIEF_SECONDS and not has_begun:
        say(f"waiting for {NAME}; `< /dev/null` goes without it")
    if _is_ready(None if seconds is None else seconds - BRIEF_SECONDS):
        return True
    complain(
        f"{'the rest of ' * has_begun}{NAME} is passed over, as it is open but was silent for "
        f"{seconds:g} s: a prompt of - waits for its end, and `< /dev/null` does not wait"
    )
    return False


def _is_ready(seconds: float | None) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def _timeout(has_begun: bool) -> float | None:
    """How many seconds of silence to wait through, by who holds the pipe. None is no limit."""
    if_unsure = LONG_SECONDS if has_begun else BRIEF_SECONDS
    try:
        pipe = str((_PROCESSES / "self/fd/0").readlink())
        caller, is_in_script = _PROCESSES / str(os.getppid()), False
        while _target(caller / "fd/0") == pipe:
            is_in_script |= not _is_wrapper(caller)
            parent = (caller / "stat").read_bytes().rpartition(b")")[2].split()[1]
            caller = _PROCESSES / parent.decode()
        if not pipe.startswith("pipe:") or pipe in map(_target, (caller / "fd").iterdir()):
            return if_unsure
    except OSError:  # there is no /proc, or the caller is outside this container or another user's
        return if_unsure
    if set(_writers(pipe)) == {b"sleep\n"}:  # the usual way to hold a pipe open
        return if_unsure
    # A pipeline that feeds a script may be meant for this command, for another, or for none.
    return LONG_SECONDS if is_in_script else None


def _is_wrapper(process: Path) -> bool:
    """Whether a process was started only to run this command, as `timeout` and `uv run` are."""
    arguments = os.fsencode("\0".join([*sys.argv[1:], ""]))
    return (process / "cmdline").read_bytes().endswith(arguments)


def _writers(pipe: str) -> Iterator[bytes]:
    """The names of the programs whose standard output is this pipe."""
    for process in _PROCESSES.glob("[0-9]*"):
        with suppress(OSError):
            if _target(process / "fd/1") == pipe:
                yield (process / "comm").read_bytes()


def _target(descriptor: Path) -> str | None:
    with suppress(FileNotFoundError):  # it is closed
        return str(descriptor.readlink())
    return None
