"""The Jinja environment that chat templates are written for, that of Transformers, guarded."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import wraps
from types import NoneType
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace

from treadle.text.prompts.sandbox import guards
from treadle.text.prompts.sandbox.metering import meter

_DATA = (str, int, float, list, tuple, dict, range, NoneType)
_HOLDERS = (Namespace, LoopContext, Cycler, Macro)  # Jinja's own, which the meter cannot see into


class Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self, extensions: list[type[Extension]]) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self.concat = _concat  # type: ignore[method-assign]
        offered = self.filters | {"tojson": _to_json}
        self.filters = {name: _guarded(name, offered[name]) for name in guards.FILTERS}
        self.tests["divisibleby"] = lambda value, num: _remainder(value, num) == 0
        self.tests["even"] = lambda value: _remainder(value, 2) == 0
        self.tests["odd"] = lambda value: _remainder(value, 2) == 1
        del self.globals["lipsum"]
        self.globals.update(
            dict=_dict,
            namespace=lambda *items, **named: _Namespace(_dict(*items, **named)),
            raise_exception=_raise_exception,
            strftime_now=_strftime_now,
        )

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, _DATA):
            allowed = guards.STRING_METHODS if isinstance(obj, str) else guards.OTHER_METHODS
            is_offered = attr in allowed or attr in getattr(obj, "_fields", ())  # of `groupby`
        else:
            is_offered = isinstance(obj, _HOLDERS)
        return is_offered and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Filters come here for each step of an `attribute`, and may copy what they find."""
        meter().tick()
        value = super().getitem(obj, argument)
        return meter().counted(value) if isinstance(obj, _HOLDERS) else value

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: N805
        method = getattr(__obj, "__wrapped__", __obj)  # the sandbox wraps `format`
        text = getattr(method, "__self__", None)
        if isinstance(text, str):
            args = tuple(list(a) if isinstance(a, Iterator) else a for a in args)
            own = {k: v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")}
            guards.STRING_METHODS[method.__name__](text, *args, **own)
        meter().tick()
        return meter().counted(super().call(__context, __obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        guards.operation(operator, left, right)
        return meter().counted(super().call_binop(context, operator, left, right))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        meter().tick()  # for each item that `select` and its kin look at
        return super().call_test(*args, **kwargs)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own argument comes before the value

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        own, value, rest = args[:first], args[first], args[first + 1 :]
        if name == "join":
            value = meter().counted(list(value))
        elif name in ("sum", "unique"):  # whose work can grow as the square of the length
            value = meter().each(value)
        guards.FILTERS[name](value, *rest, **kwargs)
        return meter().counted(function(*own, value, *rest, **kwargs))

    return guarded


def _concat(pieces: Iterable[str]) -> str:
    kept, total, allow = [], 0, meter().allow
    for piece in pieces:
        total += len(piece)
        allow(total)
        kept.append(piece)
    return "".join(kept)


def _dict(items: Any = (), /, **named: Any) -> dict[Any, Any]:
    """Pair by pair, since keys of one hash take time as the square of their number."""
    return dict(items if isinstance(items, dict) else meter().each(items), **named)


def _remainder(value: Any, divisor: Any) -> Any:
    guards.operation("%", value, divisor)
    return value % divisor


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents are beyond the meter's sight


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, keeps the order of keys and does not escape HTML."""
    guards.small(value, indent, separators)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    is_plain = indent is None and separators is None
    return encoder.encode(value) if is_plain else _concat(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    guards.small(None, pattern)
    return datetime.now().strftime(pattern)
