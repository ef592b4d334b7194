"""`treadle list`, `pull` and `rm`: the models on this machine."""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import click

import treadle
from treadle.cli.command import Argument
from treadle.cli.flags import JsonLines
from treadle.cli.terminal import json_line, printable, progress_bars, say
from treadle.errors import InputError
from treadle.options import Option
from treadle.system import machine

Names = Annotated[Sequence[str], Argument("NAME...")]


def list_(as_json: JsonLines = False) -> None:
    """Show local models, with Ollama's and LM Studio's."""
    models = treadle.local_models()
    if as_json:
        for model in models:
            print(json_line(asdict(model)))
    elif not models:
        say(f"There are no models yet. Try: treadle pull {treadle.DEFAULT_MODEL}")
    else:
        available = machine.available_memory()
        cells = [("NAME", "STORE", "TYPE", "SIZE", "RUNS")] + [
            (m.name, m.store, m.weight_type or "-", _size(m.size), _verdict(m, available))
            for m in models
        ]
        rows = [[*map(printable, row)] for row in cells]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())


def pull(names: Names) -> None:
    """Download models from the hub, or update them. An interrupted pull resumes."""
    for name in _required(names):
        with progress_bars() as progress:
            model = treadle.pull(name, progress)
        # What another program downloaded was never checked.
        problem = f", but cannot run: {model.problem}" if model.problem else ""
        print(printable(f"{model.name} is up to date ({_size(model.size)}){problem}"))


def rm(
    names: Names,
    yes: Annotated[bool, Option("Do not ask first.", flags=("--yes", "-y"))] = False,
) -> None:
    """Delete models from Hugging Face's cache. Their quantised copies go too."""
    for name in _required(names):
        size = treadle.remove_model(name, None if yes else _ask)
        print(f"kept {name}" if size is None else f"deleted {name} ({_size(size)})")


def _ask(what: str, size: int) -> bool:
    question = f"Delete {printable(what)} ({_size(size)})?"
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{question} There is no terminal to answer from: add --yes")
    return click.confirm(question, err=True)


def _required(names: Sequence[str]) -> Sequence[str]:
    if not names:
        raise click.UsageError("Give a model's NAME.")
    return names


def _verdict(model: "treadle.LocalModel", available: int) -> str:
    if model.problem:
        # An error may go on to list all that is supported, which would fill the screen.
        return "no: " + re.sub(r" \(supported: .*", "", " ".join(model.problem.split()))
    if model.chat_problem and "generate" in model.tasks:
        return f"not to chat: {model.chat_problem}"
    if model.memory > available:
        return f"slowly: it needs {_size(model.memory)}, and {_size(available)} are available"
    return "yes" if "generate" in model.tasks else f"yes, to {' and '.join(model.tasks)}"


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
