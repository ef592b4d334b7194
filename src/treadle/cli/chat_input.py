"""What the user says in a chat, from a terminal or a pipe."""

import io
import os
import re
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PASTE_SECONDS = 0.05  # a line that follows another this closely was not typed


def is_command(text: str) -> bool:
    return bool(re.fullmatch(r"/[a-z?]+", text.strip()))


def read_turns() -> Iterator[str]:
    """Messages and commands, until the input ends. From a pipe, each line is one."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a bad byte spoils only its own turn
    for text in _typed_turns() if sys.stdin.isatty() else sys.stdin:
        if text.strip():
            yield text.rstrip().lstrip("\n")


def _typed_turns() -> Iterator[str]:
    with _prompts_on_terminal():
        _enable_line_editing()
    ended = False
    while not ended:
        lines: list[str] = []
        with _prompts_on_terminal():
            try:
                print()
                lines.append(input("> "))
                # Not every terminal marks a paste, nor does every line editor know the marks.
                while not is_command(lines[-1]) and _more_is_waiting():
                    lines.append(input())
            except KeyboardInterrupt:
                lines.clear()
                print("^C")
            except EOFError:
                ended = True
                print()
        command = lines.pop() if lines and is_command(lines[-1]) else ""
        yield from ("\n".join(lines), command)


def _more_is_waiting() -> bool:
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])


def _enable_line_editing() -> None:
    with suppress(ImportError):
        import readline

        if "libedit" in (readline.__doc__ or ""):
            readline.parse_and_bind("bind ^I ed-insert")
        else:
            readline.parse_and_bind("tab: self-insert")
            if os.environ.get("TERM", "dumb") != "dumb":
                readline.parse_and_bind("set enable-bracketed-paste on")


@contextmanager
def _prompts_on_terminal() -> Iterator[None]:
    """`input` prompts and echoes on descriptor 1, so a redirected one is swapped for a while."""
    saved = os.dup(1)
    try:
        if not os.isatty(1):
            os.dup2(2, 1)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
