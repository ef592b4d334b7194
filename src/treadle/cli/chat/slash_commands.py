"""The commands of a chat. They have the spellings that Ollama's users know."""

import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import treadle
from treadle.cli import models
from treadle.cli.chat.conversation import ChatRecord, saved_names, saved_path
from treadle.cli.chat.talk import Talk
from treadle.cli.chat.turns import TurnReader
from treadle.cli.flags import system_messages
from treadle.cli.terminal import say
from treadle.errors import InputError
from treadle.options import declared, other_engines

HELP = '''\
/load MODEL              Switch to another model, and keep the conversation
/save NAME               Save the conversation. A NAME that ends in .json is a path
/load NAME, /open NAME   Reopen one: with its own model, or with the present one
/list                    The models on this machine, and the saved conversations
/set system TEXT         Set the system message. "" removes it
/set parameter NAME X    Set an option, such as temperature or num_ctx
/set think [EFFORT]      Or nothink. Likewise format json and noformat, verbose and quiet,
                         history and nohistory
/show WHAT               info, system, parameters, template or license
/clear                   Forget all but the system message
/exit, /bye, Ctrl-D      Leave
Ctrl-C cuts a reply short. """ before and after makes several lines, or a /word, one message.'''
_ALIASES = {"/bye": "/exit", "/quit": "/exit", "/reset": "/clear", "/?": "/help", "/model": "/load"}
NAMES = (*_ALIASES, *_ALIASES.values(), "/save", "/open", "/list", "/set", "/system", "/show")


def run(line: str, talk: Talk, reader: TurnReader) -> bool:
    """Does what a line says. Gives whether the chat goes on."""
    name, rest = _first_word(line)
    command, now = _ALIASES.get(name.lower(), name.lower()), talk.conversation
    if command != "/save":
        talk.contested = None
    match command, rest:
        case "/exit", _:
            return False
        case "/help", _:
            say(HELP)
        case "/clear", _:
            talk.change(replace(now, messages=system_messages(now.system)))
            talk.file = None
            say("Cleared the conversation.")
        case "/list", _:
            with redirect_stdout(sys.stderr):
                models.list_()
            say(f"Saved conversations: {', '.join(saved_names()) or 'none'}")
        case "/load" | "/open", "":
            raise InputError(f"{name} takes a name: see /help")
        case "/load", _ if not (rest.lower().endswith(".json") or rest in saved_names()):
            _switch(talk, rest)
        case "/load" | "/open", _:
            _open(talk, rest, keeps_model=command == "/open")
        case "/save", _:
            _save(talk, rest)
        case "/system", _:
            _set(talk, reader, "system", rest)
        case "/set", _:
            _set(talk, reader, *_first_word(rest))
        case "/show", _:
            say(_shown(talk, rest or "info"))
        case _:
            meant = "".join(f"Did you mean {n}? " for n in other_engines.misspelled(name, NAMES))
            raise InputError(
                f'{name} is not a command. {meant}/help lists them, and """ before and after a '
                "line sends it as text"
            )
    return True


def _switch(talk: Talk, source: str) -> None:
    now = talk.conversation
    try:
        talk.change(replace(now, model=source))
    except treadle.TreadleError as error:
        raise InputError(f"{error}; the model is still {now.model}") from None
    has_turns = len(now.messages) > (now.system is not None)
    say(f"The model is now {source}." + " It sees the conversation, until /clear." * has_turns)


def _open(talk: Talk, name: str, *, keeps_model: bool) -> None:
    path, now = saved_path(name), talk.conversation
    saved = ChatRecord.read(path, now.model)
    if keeps_model or os.path.abspath(now.model) == saved.model:  # noqa: PTH100
        saved = replace(saved, model=now.model)
    try:
        talk.change(saved.without(["context"] * keeps_model))
    except treadle.TreadleError as error:
        way_on = f"; /open {name} keeps the present model" * (saved.model != now.model)
        raise InputError(f"cannot open {path}: {error}{way_on}") from None
    talk.recall(path)


def _save(talk: Talk, name: str) -> None:
    if not (path := saved_path(name) if name else talk.file):
        raise InputError("/save takes a name: see /help")
    talk.save(path)
    say(f"Saved as {path}")


def _set(talk: Talk, reader: TurnReader, what: str, value: str) -> None:
    now = talk.conversation
    options: dict[str, Any] = {}
    match what, value:
        case "system", "":
            raise InputError('/set system takes the message, or "" for none')
        case "system", _:
            now = now.with_system(None if value == '""' else value)
        case "history" | "nohistory", "":
            reader.keeps_history = what == "history"
        case "verbose" | "quiet", "":
            talk.shows_speed = what == "verbose"
        case ("think", _) | ("nothink", ""):
            arguments = talk.options(now).get("chat_template_kwargs") or {}
            options["chat_template_kwargs"] = {**arguments, "enable_thinking": what == "think"}
            options["reasoning_effort"] = (value or None) if what == "think" else "none"
        case ("format", "json") | ("noformat", ""):
            options["response_format"] = {"type": "json_object"} if value else None
        case "parameter", _ if all(pair := _first_word(value)):
            options = _option(*pair)
        case _:
            raise InputError(f"{f'/set {what} {value}'.strip()} is not a command: see /help")
    talk.change(replace(now, options=now.options | options))
    say("Set the system message." if what == "system" else f"Set {what} {value}".strip() + ".")


def _option(name: str, text: str) -> dict[str, Any]:
    """An option by our name or another engine's. The model checks its value."""
    ours = [*declared(treadle.GenerationOptions), "context"]
    if name not in ours and (hint := other_engines.hint_for(name)) and hint.ours in ours:
        name = hint.ours
    try:
        value = shlex.split(text) if name == "stop" else json.loads(text)
    except (ValueError, RecursionError):
        value = text
    return {name: None if name == "max_new_tokens" and value in (-1, -2) else value}


def _shown(talk: Talk, what: str) -> str:
    now, config = talk.conversation, talk.model.config
    match what:
        case "info":
            used = talk.count_tokens(now.messages)
            return (
                f"{now.model}: {config.architecture}, {', '.join(config.weight_types)}. "
                f"{len(now.messages)} messages take {used} of {config.context} tokens."
            )
        case "template":
            return talk.model.chat_template or ""
        case "system" | "license":
            own = now.system if what == "system" else None
            return own or treadle.LocalModel.of(now.model).defaults()[what] or "There is none."
        case "parameters":
            stored = treadle.LocalModel.of(now.model).defaults()["options"]
            chosen = {"context": config.context} | talk.options(now)
            return f"The model's: {json.dumps(stored)}\nThis chat's: {json.dumps(chosen)}"
    raise InputError("/show takes info, system, parameters, template or license")


def _first_word(text: str) -> tuple[str, str]:
    first, rest, *_ = *text.strip().split(maxsplit=1), "", ""
    return first, rest
