"""`treadle chat`: a conversation in the terminal."""

import contextlib
import sys

import treadle
from treadle.cli.chat_input import is_command, read_turns
from treadle.cli.flags import LoadFlags, ReplyFlags, Source, System, system_messages
from treadle.cli.printing import ReplyPrinter
from treadle.cli.terminal import complain, say
from treadle.system.textfiles import is_damaged

_HELP = "Ctrl-C cuts a reply short, /reset starts afresh, and /exit, /quit or Ctrl-D leaves."


def chat(
    reply: ReplyFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    system: System = None,
) -> None:
    """Talk with a model.

    Ctrl-C cuts a reply short, /reset starts afresh, and /exit leaves.
    """
    if reply.n not in (None, 1):
        raise treadle.InputError("a conversation takes one reply at a time: leave --n out")
    options = reply.options()
    with loading.load(source) as model:
        # A missing template or a bad option shows now, not after the user has typed.
        model.stream([{"role": "user", "content": "Hello"}], **options).close()
        if sys.stdin.isatty():
            say(_HELP)
        history = system_messages(system)
        for text in read_turns():
            match text.strip() if is_command(text) else None:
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
                    history += _exchange(model, history, text, options)


def _exchange(
    model: treadle.Model,
    history: list[dict[str, str]],
    text: str,
    options: treadle.GenerationOptions,
) -> list[dict[str, str]]:
    """Shows the reply, and gives the messages to add to the history: none if it was refused."""
    asked = {"role": "user", "content": text}
    pieces, result, printer = [], None, ReplyPrinter()
    try:
        with (
            contextlib.suppress(KeyboardInterrupt),
            contextlib.closing(model.stream([*history, asked], **options)) as deltas,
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
        complain(f"the reply was cut short: {_limit(result, model.config.context)}")
    return [asked, {"role": "assistant", "content": "".join(pieces)}]


def _limit(result: treadle.Generation, context: int) -> str:
    if result.prompt_tokens + len(result.token_ids) >= context:
        return f"the context of {context} tokens is full; /reset starts afresh"
    return f"it reached its limit of {len(result.token_ids)} tokens"
