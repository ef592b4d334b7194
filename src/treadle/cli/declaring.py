"""Turns a function with annotated parameters into a Click command.

Typer does the same, but imports Pydantic for it, which was a quarter of `treadle run`'s start.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from itertools import takewhile
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import click

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "FILE"}


@dataclass(frozen=True)
class Argument:
    metavar: str


@dataclass(frozen=True)
class Flag:
    help: str
    spellings: tuple[str, ...] = ()  # by default, the parameter's name with dashes
    section: str = "Options"  # of the help
    variable: bool = False  # whether TREADLE_TOP_K stands in for --top-k
    metavar: str | None = None
    least: int | None = None


class FlagGroup:
    """The base of dataclasses that a command can take as one parameter. Each field is a flag."""

    def prepare(self) -> None:
        """Runs before the command does."""


class Command(click.Command):
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._groups: dict[str, Any] = {}
        self._flags: list[tuple[click.Parameter, Flag]] = []
        parameters = []
        for parameter in self._flattened(function):
            kind, declared = get_args(parameter.annotation)
            parameters.append(_click_parameter(parameter, kind, declared))
            if isinstance(declared, Flag):
                self._flags.append((parameters[-1], declared))
        super().__init__(
            function.__name__, params=parameters, callback=self._call, help=inspect.getdoc(function)
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuses peers' flags such as -ngl and -md, which Click would read as -n, and as -m d."""
        valued = {flag for each, _ in self._flags if each.metavar for flag in each.opts}
        words = iter(args)
        for word in takewhile(lambda word: word != "--", words):
            if word in valued:
                next(words, None)
            elif re.fullmatch(r"-[a-z][a-z-]+", word):
                from treadle.options import other_engines  # only mistakes need it

                if other_engines.row_for(word) or word[:2] not in valued:
                    raise click.NoSuchOption(word, ctx=ctx)
        return super().parse_args(ctx, args)

    def _flattened(self, function: Callable[..., None]) -> Iterator[inspect.Parameter]:
        for name, parameter in inspect.signature(function).parameters.items():
            if isinstance(parameter.annotation, type):
                self._groups[name] = parameter.annotation
            else:
                yield parameter
        for group in self._groups.values():
            yield from inspect.signature(group).parameters.values()

    def _call(self, **given: Any) -> None:
        values = {k: (list(v) or None) if isinstance(v, tuple) else v for k, v in given.items()}
        for name, group in self._groups.items():
            flags = group(**{field.name: values.pop(field.name) for field in fields(group)})
            flags.prepare()
            values[name] = flags
        self._function(**values)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in dict.fromkeys(flag.section for _, flag in self._flags):
            with formatter.section(section):
                formatter.write_dl([_row(*it) for it in self._flags if it[1].section == section])
        if starred := [option for option, flag in self._flags if flag.variable]:
            formatter.write_paragraph()
            example = f"{starred[0].envvar} for {starred[0].opts[0]}"
            formatter.write_text(f"* Has an environment variable, as in {example}.")


def _click_parameter(
    parameter: inspect.Parameter, kind: Any, declared: Flag | Argument
) -> click.Parameter:
    if isinstance(kind, UnionType):
        [kind] = set(get_args(kind)) - {NoneType}
    if repeats := get_origin(kind) is list:
        [kind] = get_args(kind)
    name, default = parameter.name, parameter.default
    settings: dict[str, Any] = {"type": kind, "required": default is parameter.empty}
    if default is not parameter.empty and not repeats:
        settings["default"] = default
    if isinstance(declared, Argument):
        nargs = -1 if repeats else 1
        return click.Argument([name], nargs=nargs, metavar=declared.metavar, **settings)

    first, *others = declared.spellings or ["--" + name.replace("_", "-")]
    if declared.variable:
        settings["envvar"] = "TREADLE_" + first[2:].upper().replace("-", "_")
    if declared.least is not None:
        settings["type"] = click.IntRange(declared.least)
    if kind is bool:
        settings["is_flag"] = True
        first += "" if default is False else f"/--no-{first[2:]}"
    else:
        settings["metavar"] = declared.metavar or _METAVARS[kind]
    return click.Option([first, *others, name], multiple=repeats, **settings)


def _row(option: click.Parameter, flag: Flag) -> tuple[str, str]:
    spellings = ", ".join(sorted(option.opts, key=len))
    if option.secondary_opts:
        spellings = spellings.replace("--", "--[no-]")
    note = " Required." if option.required else ""
    if type(option.default) in (str, int, float):
        note = f" Default: {option.default}"
    return " ".join(
        filter(None, [spellings, option.metavar, "*" * flag.variable])
    ), flag.help + note
