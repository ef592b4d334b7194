"""`treadle chat`: a conversation in the terminal."""

import contextlib
import sys
from typing import Annotated

import typer

import treadle
from treadle.cli.flags import LoadFlags, ReplyFlags, Source, system_messages, with_flag_groups
from treadle.cli.terminal import say


@with_flag_groups
def chat(
    reply: ReplyFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
) -> None:
    """Talk with a model. Ctrl-C cuts a reply short, /reset starts afresh, and /exit leaves."""
    if reply.n not in (None, 1):
        raise treadle.InputError("a conversation takes one reply at a time: leave --n out")
    options = reply.options()
    with loading.load(source) as model:
        # A missing template or a bad option shows now, not after the user has typed.
        model.stream([{"role": "user", "content": "Hello"}], **options).close()
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (gives `input` line editing and history)
            say("Ctrl-C cuts a reply short, /reset starts afresh, and /exit or Ctrl-D leaves.")
        history = system_messages(system)
        while (line := _next_line()) != "/exit":
            if line == "/reset":
                history = system_messages(system)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    history = [
                        *asked,
                        {"role": "assistant", "content": _answer(model, asked, options)},
                    ]
                except treadle.InputError as error:
                    say(f"treadle: {error}; /reset starts afresh")


def _next_line() -> str:
    try:
        return input("\n> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def _answer(
    model: treadle.Model, messages: list[dict[str, str]], options: treadle.GenerationOptions
) -> str:
    pieces = []
    deltas = model.stream(messages, **options)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(deltas):
        for delta in deltas:
            pieces.append(delta.text)
            print(delta.text, end="", flush=True)
    print(flush=True)
    return "".join(pieces)
