"""`treadle chat`: a conversation in the terminal."""

import io
import os
import re
import select
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import treadle
from treadle.cli.flags import GenerationFlags, LoadFlags, Source, System, system_messages
from treadle.cli.replies import ReplyPrinter
from treadle.cli.terminal import complain, say
from treadle.system.textfiles import is_damaged

_PASTE_SECONDS = 0.05  # a line that follows another this closely was not typed
_HELP = "Ctrl-C cuts a reply short, /reset starts afresh, and /exit, /quit or Ctrl-D leaves."


def chat(
    options: GenerationFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    system: System = None,
) -> None:
    """Talk with a model.

    Ctrl-C cuts a reply short, /reset starts afresh, and /exit leaves.
    """
    if options.get("n", 1) != 1:
        raise treadle.InputError("a conversation takes one reply at a time: leave --n out")
    options.use_lone_adapter(loading)
    with loading.load(source) as model:
        # A missing template or a bad option shows now, not after the user has typed.
        model.stream([{"role": "user", "content": "Hello"}], **options).close()
        if sys.stdin.isatty():
            say(_HELP)
        history = system_messages(system)
        for text in _read_turns():
            match text.strip() if _is_command(text) else None:
                case "/exit" | "/quit":
                    break
                case "/reset":
                    history = system_messages(system)
                case "/help" | "/?":
                    say(_HELP)
                case str(unknown):
                    complain(f"{unknown} is not a command. {_HELP}")
                case None if is_damaged(text):
                    complain(f"that message is not valid {sys.stdin.encoding} text")
                case None:
                    history += _take_turn(model, history, text, options)


def _take_turn(
    model: treadle.Model,
    history: list[dict[str, str]],
    text: str,
    options: dict[str, Any],
) -> list[dict[str, str]]:
    """Shows the reply, and gives the messages to add to the history: none if it was refused."""
    asked = {"role": "user", "content": text}
    pieces, result, printer = [], None, ReplyPrinter()
    try:
        with (
            suppress(KeyboardInterrupt),
            closing(model.stream([*history, asked], **options)) as deltas,
        ):
            for delta in deltas:
                pieces.append(delta.text)
                result = delta.result
                printer.show(delta)
    except treadle.InputError as error:
        complain(f"{error}; /reset starts afresh")
        return []
    print(flush=True)
    if result and result.finish_reason == "length":
        complain(f"the reply was cut short: {_why_cut(result, model.config.context)}")
    return [asked, {"role": "assistant", "content": "".join(pieces)}]


def _why_cut(result: treadle.Generation, context: int) -> str:
    if result.prompt_tokens + len(result.token_ids) >= context:
        return f"the context of {context} tokens is full; /reset starts afresh"
    return f"it reached its limit of {len(result.token_ids)} tokens"


def _is_command(text: str) -> bool:
    return bool(re.fullmatch(r"/[a-z?]+", text.strip()))


def _read_turns() -> Iterator[str]:
    """The user's messages and commands, until the input ends. From a pipe, each line is one."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a bad byte spoils only its own turn
    for text in _typed_turns() if sys.stdin.isatty() else sys.stdin:
        if text.strip():
            yield text.rstrip().lstrip("\n")


def _typed_turns() -> Iterator[str]:
    """Turns from a terminal, where the lines of a paste make one message."""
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
                while not _is_command(lines[-1]) and _more_is_waiting():
                    lines.append(input())
            except KeyboardInterrupt:
                lines.clear()
                print("^C")
            except EOFError:
                ended = True
                print()
        command = lines.pop() if lines and _is_command(lines[-1]) else ""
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
