"""Options, each declared once: as `Annotated[type, Option(...)]` on a field or a parameter.

The checks, the command-line flags, the server's request fields and the columns of a batch file are
all derived from these declarations. `generation.py` and `loading.py` hold the library's own.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, fields, is_dataclass, replace
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from treadle.errors import InputError
from treadle.options import checks


@dataclass(frozen=True, eq=False, repr=False)
class Option:
    """What an option means and accepts. A bool, a number or a string is checked by its type."""

    help: str
    _: KW_ONLY
    default: Any = None  # for a TypedDict's key. A field or a parameter has its own
    low: float = -math.inf
    high: float = math.inf
    above: bool = False  # whether `low` itself is refused
    choices: tuple[str, ...] = ()
    # Each replaces the check by type. It is given the name and the value, and returns the value
    # in its plain form. `read_tokens` is also given the size of the model's vocabulary.
    read: Callable[[str, Any], Any] | None = None
    read_tokens: Callable[[str, Any, int], Any] | None = None

    flags: tuple[str, ...] | None = None  # by default, the name with dashes. () is no flag
    section: str = "Options"  # of a command's help
    metavar: str | None = None
    env: bool = False  # whether a variable, as TREADLE_TOP_K for --top-k, can set the flag
    http: bool = True  # whether every route that generates takes this generation option by name

    # These come from the annotated field: see `bind`.
    name: str = ""
    types: tuple[Any, ...] = ()  # the members of its union, without None
    optional: bool = False  # whether None is a member

    def bind(self, name: str, annotation: Any, default: Any) -> "Option":
        """This declaration, with the name, type and default of the field that it annotates."""
        is_union = get_origin(annotation) in (Union, UnionType)
        members = get_args(annotation) if is_union else (annotation,)
        types = tuple(member for member in members if member is not NoneType)
        return replace(self, name=name, types=types, optional=NoneType in members, default=default)

    def check(self, value: object, vocab_size: int = 0) -> Any:
        """Returns the value in its plain form, or raises an `InputError` that names the option."""
        if self.read_tokens:
            return self.read_tokens(self.name, value, vocab_size)
        if self.read:
            return self.read(self.name, value)
        if self.choices:
            return checks.choice(self.name, value, self.choices)
        if self.types == (bool,):
            return checks.flag(self.name, value)
        if self.types == (int,):
            return checks.integer(self.name, value, self.low, self.high)
        if self.types == (float,):
            return checks.number(self.name, value, self.low, self.high, above=self.above)
        if self.types == (str,):
            return checks.text(self.name, value)
        return value  # a structure, which the code that uses it checks


@cache
def declared(owner: type) -> Mapping[str, Option]:
    """The options of a dataclass or a TypedDict, by name, with those that it inherits."""
    defaults = {each.name: each.default for each in fields(owner)} if is_dataclass(owner) else {}
    options: dict[str, Option] = {}
    for base in owner.__mro__:
        for name, annotation in inspect.get_annotations(base).items():
            origin: object = get_origin(annotation)
            if origin is Annotated and name not in options:
                kind, option = get_args(annotation)
                default = defaults.get(name, MISSING)
                options[name] = option.bind(
                    name, kind, option.default if default is MISSING else default
                )
    return options


def check_given(
    owner: type,
    given: Mapping[str, Any],
    other_call: str,
    vocab_size: int = 0,
    others: Iterable[str] = (),
) -> dict[str, Any]:
    """Checks keyword arguments against a class's options. None is left out: it means the default.

    The error for an unknown option may point to `other_call`, which takes the `others`.
    """
    options = declared(owner)
    for name in given:
        if name not in options:
            from treadle.options import other_engines  # only mistakes need it

            hint = other_engines.option_hint(str(name)[:80], options, other_call, others)
            raise InputError(f"unknown option {name!r:.80}; {hint}")
    values = {k: options[k].check(v, vocab_size) for k, v in given.items() if v is not None}
    return {name: value for name, value in values.items() if value is not None}


def check_fields(settings: object) -> None:
    """Checks the options of a dataclass that has been made. Call it from `__post_init__`."""
    owner: type = type(settings)
    for name, option in declared(owner).items():
        value = vars(settings)[name]
        if not (value is None and option.optional):
            option.check(value)
