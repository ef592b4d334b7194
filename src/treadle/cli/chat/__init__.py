"""`treadle chat`: a conversation in the terminal."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from typing import Annotated

import click
from click.core import ParameterSource

import treadle
from treadle.cli.chat import slash_commands
from treadle.cli.chat.conversation import ChatRecord, saved_path
from treadle.cli.chat.talk import Talk
from treadle.cli.chat.turns import TurnReader
from treadle.cli.flags import GenerationFlags, LoadFlags, Source, System
from treadle.cli.terminal import complain, say
from treadle.options import Option
from treadle.system.textfiles import is_damaged


def chat(
    options: GenerationFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    system: System = None,
    resume: Annotated[str | None, Option("Go on with a saved chat.", metavar="NAME")] = None,
    no_history: Annotated[bool, Option("Keep no record of what is typed.", env=True)] = False,
) -> None:
    """Talk with a model.

    /help lists the commands, Ctrl-C cuts a reply short, and /exit leaves.
    """
    options.use_lone_adapter(loading)
    start = ChatRecord(source)
    if resume is not None:
        start = ChatRecord.read(saved_path(resume), source).without({**loading, **options})
        if (
            click.get_current_context().get_parameter_source("source")
            is ParameterSource.COMMANDLINE
        ):
            start = replace(start, model=source)
    if system is not None:
        start = start.with_system(system)
    with closing(Talk(start, loading, options)) as talk:
        if resume is not None:
            talk.recall(saved_path(resume))
        if sys.stdin.isatty():
            say("/help lists the commands, Ctrl-C cuts a reply short, and /exit or Ctrl-D leaves.")
        # Whoever told Ollama to keep no history does not expect one here.
        no_history |= os.environ.get("OLLAMA_NOHISTORY", "").lower() not in ("", "0", "f", "false")
        reader = TurnReader(slash_commands.NAMES, keeps_history=not no_history)
        for text, is_command in reader:
            try:
                if is_damaged(text):
                    complain(f"that message is not valid {sys.stdin.encoding} text")
                elif not is_command:
                    talk.answer(text)
                elif not slash_commands.run(text, talk, reader):
                    break
            except treadle.TreadleError as error:
                complain(str(error))
            except KeyboardInterrupt:
                say("")
