"""Compiles a chat template, within limits, so that all of its work passes the meter."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from jinja2 import Template, nodes
from jinja2.compiler import CodeGenerator
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from treadle.text.prompts.sandbox.environment import Environment
from treadle.text.prompts.sandbox.metering import meter

# Compiling is not metered, and its work can grow as the square of a template's size.
_LONGEST_TEMPLATE = 2**18  # characters
_MOST_TOKENS = 2**14  # Jinja's
_LONGEST_CODE = 2**22  # characters of the Python that it becomes
_COUNTED, _EACH = "counted value", "each item"  # filters that no template can spell


@lru_cache(maxsize=32)
def compile_template(text: str) -> Template:
    if len(text) > _LONGEST_TEMPLATE:
        raise SecurityError(f"it is longer than {_LONGEST_TEMPLATE:,} characters")
    environment = Environment([_GenerationTag, _TokenLimit, loopcontrols])
    environment.code_generator_class = _CodeLimit
    environment.filters[_COUNTED] = lambda value: meter().counted(value)
    environment.filters[_EACH] = lambda items: meter().each(items)
    tree = _Metering().visit(environment.parse(text))
    return environment.from_string(tree.set_environment(environment))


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
    """Sends through the meter what the environment has no hook for."""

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
