"""Turns a function whose parameters are declared options into a Click command.

Typer does the same, but imports Pydantic for it, which was a quarter of `treadle run`'s start.
"""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, get_args, get_origin

import click
from click.core import ParameterSource

from treadle.errors import InputError
from treadle.options import Option, declared

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "FILE"}


@dataclass(frozen=True)
class Argument:
    """Annotates a positional argument, as `Option` annotates a flag."""

    metavar: str


class FlagGroup:
    """Flags that a command takes as one parameter. Those given are its constructor's keywords."""

    @classmethod
    def declarations(cls) -> Iterable[Option]:
        """The options that become flags: by default, the group's own fields."""
        group: type = cls
        return declared(group).values()

    def prepare(self) -> None:
        """Runs before the command does."""


class FunctionCommand(click.Command):
    """A command with a function's name and docstring, and a flag or a group for each parameter."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._groups: dict[str, tuple[type[FlagGroup], list[Option]]] = {}
        arguments: list[click.Parameter] = []
        self._flags: list[tuple[click.Option, Option]] = []
        for name, parameter in inspect.signature(function).parameters.items():
            if isinstance(group := parameter.annotation, type):
                assert issubclass(group, FlagGroup)
                self._groups[name] = group, [o for o in group.declarations() if o.flags != ()]
                continue
            kind, marker = get_args(parameter.annotation)
            if isinstance(marker, Argument):
                arguments.append(_argument(name, kind, marker))
            else:
                option = marker.bind(name, kind, parameter.default)
                is_own = not marker.name  # and not borrowed from the library's declarations
                self._flags.append((_flag(option, checks_range=is_own), option))
        # The library checks its options itself, so that the errors are the same as in Python.
        for _, options in self._groups.values():
            self._flags += [(_flag(option, checks_range=False), option) for option in options]
        super().__init__(
            function.__name__,
            params=[*arguments, *(flag for flag, _ in self._flags)],
            callback=self._call,
            help=inspect.getdoc(function),
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuses other engines' flags such as -md, which Click would read as -m d."""
        valued = {spelling for flag, _ in self._flags if flag.metavar for spelling in flag.opts}
        words = iter(args)
        for word in takewhile(lambda word: word != "--", words):
            if word in valued:
                next(words, None)
            elif re.fullmatch(r"-[a-z][a-z-]+", word):
                from treadle.options import other_engines  # only mistakes need it

                if other_engines.hint_for(word) or word[:2] not in valued:
                    raise click.NoSuchOption(word, ctx=ctx)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Lists the flags by section."""
        for section in dict.fromkeys(option.section for _, option in self._flags):
            with formatter.section(section):
                formatter.write_dl([_help(*it) for it in self._flags if it[1].section == section])
        if starred := [flag for flag, option in self._flags if option.env]:
            formatter.write_paragraph()
            example = f"{starred[0].envvar} for {starred[0].opts[0]}"
            formatter.write_text(f"* Has an environment variable, as in {example}.")

    def _call(self, **values: Any) -> None:
        source_of = click.get_current_context().get_parameter_source
        for flag, option in self._flags:
            if any(get_origin(each) is Mapping for each in option.types):
                values[option.name] = parse_json(flag.opts[0], values[option.name])
        for name, (group, options) in self._groups.items():
            own = {option.name: values.pop(option.name) for option in options}
            given = {k: v for k, v in own.items() if source_of(k) != ParameterSource.DEFAULT}
            values[name] = group(**given)
            values[name].prepare()
        self._function(**values)


def parse_json(flag: str, text: str | None) -> Any:
    """The value of a flag that takes JSON."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} is not valid JSON: {error}") from None


def _item_type(annotation: Any) -> Any:
    """The type of a sequence's items. None if it is no sequence."""
    return get_args(annotation)[0] if get_origin(annotation) in (tuple, Sequence) else None


def _argument(name: str, kind: Any, marker: Argument) -> click.Argument:
    if item := _item_type(kind):
        return click.Argument([name], type=item, nargs=-1, metavar=marker.metavar)
    return click.Argument([name], type=kind, metavar=marker.metavar)


def _flag(option: Option, *, checks_range: bool) -> click.Option:
    """A sequence is a flag that repeats, a bool a switch, and any other structure is text."""
    item = next(filter(None, map(_item_type, option.types)), None)
    kind = item or option.types[0]
    if kind not in (bool, int, float, Path) or (kind is Path and option.read):
        kind = str
    first, *others = option.flags or ["--" + option.name.replace("_", "-")]
    is_required = option.default is inspect.Parameter.empty
    settings: dict[str, Any] = {"type": kind, "required": is_required, "multiple": bool(item)}
    if not (is_required or item):
        is_text = kind is str and option.default is not None
        settings["default"] = str(option.default) if is_text else option.default
    if option.env:
        settings["envvar"] = "TREADLE_" + first[2:].upper().replace("-", "_")
    if checks_range and option.low > -math.inf:
        settings["type"] = click.IntRange(int(option.low))
    if kind is bool:
        settings["is_flag"] = True
        first += "" if option.default is False else f"/--no-{first[2:]}"
    else:
        settings["metavar"] = option.metavar or _METAVARS[kind]
    return click.Option([first, *others, option.name], **settings)


def _help(flag: click.Option, option: Option) -> tuple[str, str]:
    """The two columns of a flag's line in the help."""
    spellings = ", ".join(sorted(flag.opts, key=len))
    if flag.secondary_opts:
        spellings = spellings.replace("--", "--[no-]")
    notes = [option.help]
    notes += [f"One of {', '.join(option.choices)}."] * bool(option.choices)
    notes += ["Repeatable."] * flag.multiple + ["Required."] * flag.required
    notes += [f"Default: {flag.default}"] * (type(flag.default) in (str, int, float))
    notes += ["On by default."] * (flag.default is True)
    return " ".join(filter(None, [spellings, flag.metavar, "*" * option.env])), " ".join(notes)
