"""The Jinja environment that chat templates are written for, that of Transformers, with limits.

Jinja's sandbox keeps a template from running code. Here each loop, call and new value is also
metered, so that a template can neither hang nor fill the memory.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from treadle.text import guards
from treadle.text.metering import meter, metered

_LONGEST_TEMPLATE = 2**18  # characters
_COUNTED, _EACH = "counted value", "each item"  # filters that no template can spell
_DATA = (str, int, float, list, tuple, dict, set, range)


@lru_cache(maxsize=32)
def compile_template(text: str) -> Template:
    if len(text) > _LONGEST_TEMPLATE:
        raise SecurityError(f"it is longer than {_LONGEST_TEMPLATE:,} characters")
    environment = _Environment()
    tree = _Metering().visit(environment.parse(text))
    return environment.from_string(tree.set_environment(environment))


def render(template: Template, variables: dict[str, Any]) -> str:
    with metered(variables):
        return template.render(variables)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self.concat = _concat  # type: ignore[method-assign]
        offered = self.filters | {"tojson": _to_json}
        self.filters = {name: _guarded(name, offered[name]) for name in guards.FILTERS}
        self.filters[_COUNTED] = lambda value: meter().counted(value)
        self.filters[_EACH] = lambda items: meter().each(items)
        self.tests["divisibleby"] = lambda value, num: _remainder(value, num) == 0
        self.tests["even"] = lambda value: _remainder(value, 2) == 0
        self.tests["odd"] = lambda value: _remainder(value, 2) == 1
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, (*_DATA, type)):
            allowed = guards.STRING_METHODS if isinstance(obj, str) else guards.OTHER_METHODS
            if attr not in allowed or isinstance(obj, type):
                return False
        return super().is_safe_attribute(obj, attr, value)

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


class _Metering(NodeTransformer):
    """Sends through the meter what the environment has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through(_EACH, node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through(_COUNTED, child) for child in node.nodes]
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
    return isinstance(node, nodes.List | nodes.Tuple | nodes.Dict | nodes.Compare | nodes.Test)


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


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


def _remainder(value: Any, divisor: Any) -> Any:
    guards.operation("%", value, divisor)
    return value % divisor


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents are beyond the meter's sight


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and here only emits its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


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
