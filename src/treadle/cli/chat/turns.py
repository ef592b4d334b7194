"""Reads a user's messages and commands, and keeps those that were typed for later runs."""

import io
import json
import os
import re
import select
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from treadle.cli.chat.conversation import data_folder, write_privately
from treadle.cli.terminal import complain
from treadle.errors import TreadleError
from treadle.system.textfiles import is_damaged

_PASTE_SECONDS = 0.05  # a line that follows another this closely was not typed
_HISTORY_LENGTH = 1000  # turns
_QUOTES = '"""'
_COMMAND = re.compile(r"/[A-Za-z?][\w?-]*(\s|$)")  # so /usr/bin is none
_QUOTED = re.compile(r'(?P<command>/(set\s+)?system\s+)?"""(?P<text>.*)', re.DOTALL)


class TurnReader:
    """Gives each turn's text, and whether it is a command, until the input ends.

    From a pipe, each line is a turn. On a terminal, the lines of a paste make one.
    """

    def __init__(self, commands: Collection[str], *, keeps_history: bool) -> None:
        self.keeps_history = keeps_history
        self._commands, self._is_terminal = commands, sys.stdin.isatty()
        self._next: str | None = None  # a command that was typed ahead, right after a message
        self._has_ended = False
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")  # a bad byte spoils only its own turn
        if self._is_terminal:
            with _prompts_on_terminal():
                self._add_to_editor = _line_editor()
            for text in _read_history():
                self._add_to_editor(text)

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        while self._next or not self._has_ended:
            typed = self._typed() if self._is_terminal else self._whole(self._line(""))
            if not (typed := typed.rstrip().lstrip("\n")):
                continue
            self._remember(typed)
            quoted = _QUOTED.fullmatch(typed.lstrip())
            text, closed, after = quoted["text"].partition(_QUOTES) if quoted else ("", "", "")
            if quoted and not closed:
                complain(f"the input ended before the closing {_QUOTES}")
            elif not quoted or after:  # such as code that begins with a docstring
                yield typed, bool(_COMMAND.match(typed.lstrip()))
            elif quoted["command"]:
                yield quoted["command"] + (text.strip() or '""'), True
            elif text.strip():
                yield text.rstrip().lstrip("\n"), False

    def _typed(self) -> str:
        text, self._next = self._next, None
        if text:
            return text
        with _prompts_on_terminal():
            try:
                print()
                lines = [self._line("> ")]
                # Not every terminal marks a paste, nor does every line editor know the marks.
                is_command = _COMMAND.match(lines[0]) and lines[0].split()[0] in self._commands
                while not (is_command or self._has_ended or self._next) and _more_is_waiting():
                    lines.append(self._line(""))
                    if lines[-1].strip() in self._commands and _QUOTES not in lines[0]:
                        self._next = lines.pop()
                return self._whole("\n".join(lines))
            except KeyboardInterrupt:
                print("^C")
                return ""

    def _whole(self, start: str) -> str:
        """Reads on to the line that closes the quotes, if the start of a turn opens any."""
        lines, quoted = [start], _QUOTED.fullmatch(start.lstrip())
        is_open = quoted and _QUOTES not in quoted["text"]
        while is_open and not self._has_ended:
            lines.append(self._line("... "))
            is_open = not lines[-1].rstrip().endswith(_QUOTES)
        return "\n".join(lines)

    def _line(self, prompt: str) -> str:
        try:
            return input(prompt if self._is_terminal else "")
        except EOFError:
            self._has_ended = True
            if self._is_terminal:
                print()
            return ""

    def _remember(self, text: str) -> None:
        if not self._is_terminal or "\0" in text or is_damaged(text):
            return
        self._add_to_editor(text)
        if self.keeps_history:
            # Read again, since another chat may have added to it.
            kept = [*(each for each in _read_history() if each != text), text][-_HISTORY_LENGTH:]
            try:
                write_privately(data_folder() / "history.json", json.dumps(kept).encode())
            except TreadleError as error:
                self.keeps_history = False
                complain(f"{error}, so what you type is not kept for the next run")


def _read_history() -> list[str]:
    try:
        kept = json.loads((data_folder() / "history.json").read_bytes())
        return [text for text in kept if "\0" not in text and not is_damaged(text)]
    except (OSError, TypeError, ValueError):  # there is none yet, or it is beyond use
        return []


def _more_is_waiting() -> bool:
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])


def _line_editor() -> Callable[[str], None]:
    """Switches line editing on, and gives the function that adds to its history."""
    with suppress(ImportError):
        import readline

        readline.set_auto_history(False)  # it would take each line of a message for one
        if "libedit" in (readline.__doc__ or ""):
            readline.parse_and_bind("bind ^I ed-insert")
        else:
            readline.parse_and_bind("tab: self-insert")
            if os.environ.get("TERM", "dumb") != "dumb":
                readline.parse_and_bind("set enable-bracketed-paste on")
        return readline.add_history
    return lambda text: None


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
