"""Compiles and renders chat templates, which come with a model's files, from anyone.

Jinja's sandbox keeps a template from running code. Here each loop, call and new value is also
metered, so that it can neither hang nor fill the memory.
"""

import json
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Set, ValuesView
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from types import MethodType, NoneType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.compiler import CodeGenerator
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Token, TokenStream
from jinja2.nodes import EvalContext
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from treadle.text.chat.go_values import GO_FUNCTIONS

# Compiling is not metered, and its work can grow as the square of a template's size.
_LONGEST_TEMPLATE = 2**18  # characters
_MOST_TOKENS = 2**14  # as Jinja's lexer counts them
_LONGEST_CODE = 2**22  # characters of the Python that it becomes
_COUNTED, _EACH = "counted value", "each item"  # filters that no template can spell


SECONDS = 2.0  # of the thread's CPU time, so load does not count; and 2 more per MiB of input
# Some published templates look through all the messages for each one, which gets time of its own.
_MANY_MESSAGES = 1000  # these get 2 s more, and fewer get less by the square
_LARGEST = 2**20  # characters in one value; and 8 more for each of the input
_LONGEST_INTEGER = 256  # bits
_VALUES = 128  # all the values made may add up to this many of the largest
_PER_ITEM = 8  # what an item of a list or dict counts for
_CONTAINERS = (list, tuple, set, KeysView, ValuesView, ItemsView)


_DATA = (str, int, float, list, tuple, dict, range, NoneType)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HOLDERS = (Namespace, LoopContext, Cycler, Macro)  # Jinja's own, which the meter cannot see into


_WIDEST = 999  # of padding and precision, and of a text to search for or to strip
_WIDE_FIELD = {
    "%": re.compile(
        r"%(\(.{0,99}\))?[-#0 +.\d]{0,99}?(\*|\d{4})|%\([^)]{99}|%\([^)]*\(", re.DOTALL
    ),
    "{": re.compile(r"\{[^{}:]*:[^{}]*(\{|\d{4})"),
}
_LOOKUP_FIELD = re.compile(r"\{[^{}:]*[.\[]")


@lru_cache(maxsize=32)
def compile_template(text: str) -> Template:
    """Compiles a template, within limits, so that all of its work passes the meter."""
    if len(text) > _LONGEST_TEMPLATE:
        raise SecurityError(f"it is longer than {_LONGEST_TEMPLATE:,} characters")
    environment = _ChatEnvironment()
    tree = _Metering().visit(environment.parse(text))
    return environment.from_string(tree.set_environment(environment))


def render(template: Template, variables: dict[str, Any]) -> str:
    """Renders a compiled template, within limits that grow with the size of `variables`."""
    token = _current_meter.set(_Meter(variables))
    try:
        return template.render(variables)
    finally:
        _current_meter.reset(token)


class _Meter:
    """The time and memory that one rendering may still use."""

    def __init__(self, variables: dict[str, Any]) -> None:
        messages = variables.get("messages") or ()
        # By id, as they outlive the rendering and cannot change. Slices of them are sized often.
        self._sizes = {id(m): _size_of(m, 2**40, {}) for m in messages if isinstance(m, dict)}
        input_size = _size_of(variables, 2**40, self._sizes)
        pairs = min(len(messages) / _MANY_MESSAGES, 1) ** 2
        self._largest = _LARGEST + 8 * input_size
        self._left = _VALUES * self._largest
        self._seconds = SECONDS * (1 + input_size / 2**20 + pairs)
        self._deadline = time.thread_time() + self._seconds
        self._next_look = 0.0

    def tick(self) -> None:
        """Raises if the time has run out."""
        if (now := time.monotonic()) > self._next_look:  # the thread's own clock is slow to read
            if time.thread_time() > self._deadline:
                raise SecurityError(f"it ran for more than {self._seconds:.1f} s")
            self._next_look = now + 0.001

    def allow(self, size: int) -> None:
        """Raises if a value of this size, which is about to be made, is too large."""
        if size > self._largest:
            raise SecurityError(f"it makes a value of more than {self._largest:,} characters")

    def size(self, value: Any) -> int:
        return _size_of(value, self._largest, self._sizes)

    def counted(self, value: Any) -> Any:
        """Charges for a value that has been made."""
        self.tick()
        if value is True or value is False:  # as from every comparison
            return value
        if isinstance(value, Iterator):
            return self.each(value, are_new=True)
        if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER:
            raise SecurityError(f"it makes a number of more than {_LONGEST_INTEGER} bits")
        size = len(value) if isinstance(value, str) else self.size(value)
        self.allow(size)
        self._left -= size
        if self._left < 0:
            raise SecurityError("it uses too much memory")
        return value

    def each(self, items: Iterable[Any], are_new: bool = False) -> Iterator[Any]:
        """Iterates, and checks the time at each item. Items that `are_new` are charged for too."""
        # Freeing a long chain of bare generators overflows the C stack. Lists are freed in turns.
        return self._each([items], are_new)

    def _each(self, held: list[Iterable[Any]], are_new: bool) -> Iterator[Any]:
        total = 0
        for item in held[0]:
            self.tick()
            if are_new:  # whoever takes them may keep them all
                total += _PER_ITEM + self.size(item)
                self.allow(total)
            yield item


_current_meter: ContextVar[_Meter] = ContextVar("meter")
# Outside `render` this raises, which also keeps Jinja from folding constants.
_meter = _current_meter.get


def _size_of(value: Any, enough: int, known: dict[int, int]) -> int:
    """About a value's length when printed, counted up to `enough`. Shared parts count each time."""
    total, pending = 0, [value]
    while pending and total <= enough:
        item = pending.pop()
        if isinstance(item, str):
            total += len(item)
        elif id(item) in known:
            total += known[id(item)]
        elif isinstance(item, dict):
            total += 2 * _PER_ITEM * len(item)
            pending += [*item, *item.values()]
        elif isinstance(item, _CONTAINERS):
            total += _PER_ITEM * len(item)
            pending += item
        elif isinstance(item, range):
            total += _PER_ITEM * len(item)
        elif isinstance(item, MethodType):  # which prints its object
            pending.append(item.__self__)
    return total


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and here only emits its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _TokenLimit(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for count, token in enumerate(stream):
            if count == _MOST_TOKENS:
                raise SecurityError(f"it has more than {_MOST_TOKENS:,} names, values and signs")
            yield token


class _CodeLimit(CodeGenerator):
    def write(self, x: str) -> None:
        super().write(x)
        if self.stream.tell() > _LONGEST_CODE:
            raise SecurityError(f"it compiles to more than {_LONGEST_CODE:,} characters")


class _Metering(NodeTransformer):
    """Rewrites a template's tree, to meter the work for which the environment has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through(_EACH, node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through(_COUNTED, child) for child in node.nodes]
        elif isinstance(node, nodes.Compare):  # a chain of them can be as long as the template
            for operand in node.ops[1:]:
                operand.expr = _through(_COUNTED, operand.expr)
            return _through(_COUNTED, node)
        elif isinstance(node, nodes.Concat):
            return _through("join", _through(_COUNTED, nodes.List(node.nodes)))
        elif isinstance(node, nodes.Expr) and _makes_or_scans(node):
            return _through(_COUNTED, node)
        return node


def _makes_or_scans(node: nodes.Expr) -> bool:
    if getattr(node, "ctx", "load") != "load":
        return False
    if isinstance(node, nodes.Name):
        return node.name in ("varargs", "kwargs")
    if isinstance(node, nodes.Getitem):
        return isinstance(node.arg, nodes.Slice)
    return isinstance(node, nodes.List | nodes.Tuple | nodes.Dict | nodes.Test)


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _ChatEnvironment(ImmutableSandboxedEnvironment):
    """The environment that chat templates are written for, that of Transformers, metered."""

    code_generator_class = _CodeLimit
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self) -> None:
        extensions = [_GenerationTag, _TokenLimit, loopcontrols]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        offered = self.filters | {"tojson": _to_json}
        self.filters = {name: _guarded(name, offered[name]) for name in _FILTERS}
        self.filters[_COUNTED] = lambda value: _meter().counted(value)
        self.filters[_EACH] = lambda items: _meter().each(items)
        self.tests["divisibleby"] = lambda value, num: _remainder(value, num) == 0
        self.tests["even"] = lambda value: _remainder(value, 2) == 0
        self.tests["odd"] = lambda value: _remainder(value, 2) == 1
        del self.globals["lipsum"]
        self.globals.update(
            GO_FUNCTIONS,
            dict=_dict,
            namespace=lambda *items, **named: _OpaqueNamespace(_dict(*items, **named)),
            raise_exception=_raise_exception,
            strftime_now=_strftime_now,
        )

    def concat(self, parts: Iterable[str]) -> str:
        return _concat(parts)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, _DATA):
            allowed = _STRING_METHODS if isinstance(obj, str) else _OTHER_METHODS
            is_offered = attr in allowed or attr in getattr(obj, "_fields", ())  # of `groupby`
        else:
            is_offered = isinstance(obj, _HOLDERS)
        return is_offered and super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up a dict's key or a namespace's data as Jinja would, but several times faster."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        is_variable = type(obj) is _OpaqueNamespace and not attribute.startswith("_")
        if is_variable and isinstance(value := getattr(obj, attribute, self), _DATA):
            return value
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Meters a lookup. Filters make one for each step of an `attribute`, and may copy it."""
        _meter().tick()
        value = super().getitem(obj, argument)
        return _meter().counted(value) if isinstance(obj, _HOLDERS) else value

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: N805
        method = getattr(__obj, "__wrapped__", __obj)  # the sandbox wraps `format`
        text = getattr(method, "__self__", None)
        if isinstance(text, str):
            args = tuple(list(a) if isinstance(a, Iterator) else a for a in args)
            __context.call(_STRING_METHODS[method.__name__], text, *args, **kwargs)
        _meter().tick()
        return _meter().counted(super().call(__context, __obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_operation(operator, left, right)
        return _meter().counted(super().call_binop(context, operator, left, right))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        _meter().tick()  # for each item that `select` and its kin look at
        return super().call_test(*args, **kwargs)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a filter, to check its arguments and charge for its result."""

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        # Some filters are passed an object of Jinja's before the value.
        first = int(isinstance(args[0], (Context, EvalContext, _ChatEnvironment)))
        own, value, rest = args[:first], args[first], args[first + 1 :]
        if name == "join":
            value = _meter().counted(list(value))
        elif name in ("sum", "unique"):  # whose work can grow as the square of the length
            value = _meter().each(value)
        _FILTERS[name](value, *rest, **kwargs)
        return _meter().counted(function(*own, value, *rest, **kwargs))

    return guarded


def _concat(parts: Iterable[str]) -> str:
    kept, total, allow = [], 0, _meter().allow
    for part in parts:
        total += len(part)
        allow(total)
        kept.append(part)
    return "".join(kept)


def _dict(items: Any = (), /, **named: Any) -> dict[Any, Any]:
    """`dict`, metered pair by pair, since keys of one hash take quadratic time."""
    return dict(items if isinstance(items, dict) else _meter().each(items), **named)


def _remainder(value: Any, divisor: Any) -> Any:
    _check_operation("%", value, divisor)
    return value % divisor


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents are beyond the meter's sight


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Unlike Jinja's, it keeps the keys' order and does not escape HTML."""
    _check_small(value, indent, separators)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    is_plain = indent is None and separators is None
    return encoder.encode(value) if is_plain else _concat(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    _check_small(None, pattern)
    return datetime.now().strftime(pattern)


def _check_operation(operator: str, left: Any, right: Any) -> None:
    """Refuses arithmetic whose result, or work, would be far larger than its operands."""
    if operator == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(times, int):
                _meter().allow(_meter().size(repeated) * times)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        if (left.bit_length() - 1) * right > _LONGEST_INTEGER:
            raise SecurityError(f"it makes a number of more than {_LONGEST_INTEGER} bits")
    elif operator == "-" and (isinstance(left, Set) or isinstance(right, Set)):
        raise SecurityError("a difference of sets is unsafe")  # they can take quadratic time
    elif operator == "%" and isinstance(left, str):
        _check_format("%", left, right)


def _check_small(subject: Any, *arguments: Any, **named: Any) -> None:
    """Refuses a width or a pattern beyond the limit."""
    for value in (*arguments, *named.values()):
        if (abs(value) if isinstance(value, int) else _meter().size(value)) > _WIDEST:
            raise SecurityError(f"it passes a width or a pattern beyond {_WIDEST}")


def _check_format(opener: str, pattern: str, values: Any) -> None:
    if len(pattern) > 16 * _WIDEST or _WIDE_FIELD[opener].search(pattern):
        raise SecurityError(f"it formats with a width beyond {_WIDEST}, or too long a pattern")
    _meter().allow(pattern.count(opener) * (_meter().size(values) + _WIDEST))


def _check_replace(text: Any, old: Any = "", new: Any = "", count: Any = None) -> None:
    _meter().allow(str(text).count(str(old)) * len(str(new)))


def _check_indent(text: Any, width: Any = 4, first: Any = False, blank: Any = False) -> None:
    _check_small(text, width)
    _meter().allow(len(str(text).splitlines()) * (width if isinstance(width, int) else len(width)))


def _check_join(items: Any, d: Any = "", attribute: Any = None) -> None:
    _meter().allow(len(items) * len(str(d)))


def _check_percent(pattern: Any, *values: Any, **named: Any) -> None:
    _check_format("%", str(pattern), (values, named))


def _check_braces(pattern: str, *values: Any, **named: Any) -> None:
    _check_format("{", pattern, (values, named))
    if _LOOKUP_FIELD.search(pattern.replace("{{", "")):
        raise SecurityError("a field that looks into its value is unsafe")


def _check_nothing(*arguments: Any, **named: Any) -> None:
    """The check for an operation whose work and result grow only as its operands do."""


def _table(
    plain: str, narrow: str, **others: Callable[..., None]
) -> dict[str, Callable[..., None]]:
    return (
        dict.fromkeys(plain.split(), _check_nothing)
        | dict.fromkeys(narrow.split(), _check_small)
        | others
    )


# The filters and methods that a template may use, each with the check that its arguments must pass.
_FILTERS = _table(
    "abs attr capitalize count d default dictsort e escape first float forceescape int "
    "items last length list lower map max min random reject rejectattr reverse safe select "
    "selectattr sort string sum title tojson truncate unique upper urlencode wordcount",
    "batch center groupby round slice trim",
    format=_check_percent,
    indent=_check_indent,
    join=_check_join,
    replace=_check_replace,
)
_STRING_METHODS = _table(
    "capitalize casefold count endswith find index isalnum isalpha isascii isdecimal isdigit "
    "isidentifier islower isnumeric isprintable isspace istitle isupper lower partition "
    "removeprefix removesuffix split splitlines startswith swapcase title upper",
    "center ljust lstrip rfind rindex rjust rpartition rsplit rstrip strip zfill",
    format=_check_braces,
    format_map=_check_braces,
    join=lambda separator, items: _check_join(items, separator),
    replace=_check_replace,
)
_OTHER_METHODS = frozenset(("copy", "count", "get", "index", "items", "keys", "values"))
