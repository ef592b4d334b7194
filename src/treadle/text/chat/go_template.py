"""Translates Ollama's templates, which are in Go's `text/template` language, into Jinja.

The sandbox's limits and the tests of what a template can express then hold for them too.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import count

from treadle.errors import InputError
from treadle.text.chat.go_values import chat_roots, thinking_fields, turn_roots
from treadle.text.chat.template import render_text

_LONGEST = 2**18  # characters
_DEEPEST = 64  # blocks, where each `else if` is one more
_MOST_STEPS = 999  # tokens and fields in one action, whose translation takes quadratic time
_SPACES = " \t\r\n"
_OPENING = re.compile(r"\{\{(-[ \t\r\n])?(/\*.*?(?:\*/|\Z))?", re.DOTALL)
_TOKEN = re.compile(
    r"""(?P<closing>([ \t\r\n]-)?\}\}) | (?P<space>\s)
    | "(\\.|[^"\\\n])*" | `[^`]*` | -?\d+(\.\d+)? | :?= | [,|(]
    | (\$\w*|\))(\.\w+)* | (\.\w+)+ | \. | \w+""",
    re.VERBOSE,
)
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_DAYS_AGO = {"currentDate": 0, "yesterdayDate": 1}
# Templates find their last message by the length of a slice, which would take quadratic time.
_REST_OF_MESSAGES = re.compile(r"go_slice\((root\['Messages']), ([\w.]+)\)")


@dataclass
class _GoBlock:
    """An `if`, `with` or `range` whose `end` has not come yet."""

    dot: str  # the Jinja for `.` inside it
    variables: dict[str, str] = field(default_factory=dict)  # the Jinja for each, by its name
    otherwise: tuple[str, ...] = ()  # the Jinja statements that its `else` becomes
    end: str = "endif"
    is_chained: bool = False  # it follows an `else`, whose `end` it shares


class GoTemplate:
    """One template, translated. What Go would not parse, or Jinja cannot do, is an InputError."""

    def __init__(self, text: str) -> None:
        if len(text) > _LONGEST:
            raise InputError(f"it is longer than {_LONGEST:,} characters")
        self.fields: set[str] = set()  # all that it names, in small letters
        self._lines: list[str] = []
        self._blocks = [_GoBlock("root", {"$": "root"})]
        self._names = (f"v.x{number}" for number in count())  # Go's variables outlive a loop's turn
        self._tokens: deque[str] = deque()
        self._follows_response = False
        try:
            for item in _items(text):
                self._translate(item)
        except (IndexError, RecursionError):
            raise InputError("an action is incomplete, or nested too deeply") from None
        if len(self._blocks) > 1:
            raise InputError("an {{ end }} is missing")
        if self.fields.isdisjoint(("messages", "response")):
            self._translate([".Response"])

    def chat_template(self, image: str, *, adds_bos: bool) -> str:
        """The Jinja for a conversation. `image` is an image's placeholder, if there is one."""
        # Ollama lets a model think unless it is told not to.
        usual = "true" if "thinking" in self.fields else "none"
        thinking = f"go_thinking(enable_thinking | d({usual}), reasoning_effort | d(none))"
        call = "go_chat(messages, tools" if "messages" in self.fields else "go_turns(messages"
        marks = f"image={image!r}" if image else "''"  # a template that says "image" takes them
        lines = [f"{{%- set runs = {call}, {thinking}, {marks}) -%}}", self._runs()]
        if adds_bos:  # which Ollama leaves to the tokenizer
            lines = ["{%- set text -%}", *lines, "{%- endset -%}"]
            lines.append("{{- (bos_token if text[: bos_token | length] != bos_token) ~ text -}}")
        return "\n".join(lines)

    def render(
        self, system: str, prompt: str, suffix: str = "", think: bool | str | None = None
    ) -> str:
        """The text for one prompt, with no BOS. With a `suffix`, it asks for what lies between."""
        effort = think if isinstance(think, str) else None
        thinking = thinking_fields(None if think is None else bool(think), effort)
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt})
        if suffix:
            runs = [({"Prompt": prompt, "Suffix": suffix, "Response": ""} | thinking, False)]
        elif "messages" in self.fields:
            runs = chat_roots(messages, None, thinking, "")
        else:
            runs = turn_roots(messages, thinking, "")
        return render_text(self._runs(), {"runs": runs}, InputError)

    def _runs(self) -> str:
        start = "{%- set v = namespace() -%}", "{%- for root, is_open in runs -%}"
        return "\n".join([*start, *self._lines, "{%- endfor -%}"])

    def _translate(self, item: str | list[str]) -> None:
        if isinstance(item, str):
            self._write(repr(item))
            return
        if len(item) + sum(each.count(".") for each in item if each[0] in "$).") > _MOST_STEPS:
            raise InputError(f"an action has more than {_MOST_STEPS} names, values and signs")
        self._tokens = deque(item)
        if item[0] in ("if", "with", "range"):
            self._begin(is_chained=False)
        elif item[0] == "else":
            self._else()
        elif item in (["break"], ["continue"]):
            if not any(block.end == "endfor" for block in self._blocks):
                raise InputError(f"{{{{ {item[0]} }}}} is outside a range")
            self._do(self._tokens.pop())
        elif item[0] == "end":
            self._tokens.popleft()
            self._end()
        else:
            names, declares = self._targets()
            value = self._pipeline()
            for name in names:
                self._assign(name, value, declares)
            if not names:
                self._write(f"go_text({value})")
            self._follows_response |= ".Response" in item
        if self._tokens:
            raise InputError(f"{self._tokens[0]!r:.40} is out of place")

    def _begin(self, *, is_chained: bool) -> None:
        if len(self._blocks) > _DEEPEST:
            raise InputError(f"its blocks are nested more than {_DEEPEST} deep")
        kind = self._tokens.popleft()
        names, declares = self._targets()
        value, held = self._pipeline(), next(self._names)
        block = _GoBlock(self._blocks[-1].dot, otherwise=("else",), is_chained=is_chained)
        self._blocks.append(block)
        if kind == "range":
            key, block.dot = f"key_{held[2:]}", f"item_{held[2:]}"
            block.otherwise, block.end = ("endfor", f"if not {held}"), "endfor"
            self._do(f"set {held} = go_range({value})", f"for {key}, {block.dot} in {held}")
            for name, each in zip(reversed(names), (block.dot, key), strict=False):
                self._assign(name, each, declares)
            return
        if names or kind == "with":
            self._do(f"set {held} = {value}")
            value, block.dot = held, held if kind == "with" else block.dot
        for name in names:
            self._assign(name, held, declares)
        self._do(f"if {value}")

    def _else(self) -> None:
        block = self._blocks[-1]
        if not block.otherwise:
            raise InputError("an {{ else }} is out of place")
        self._do(*block.otherwise)
        block.dot, block.otherwise, block.end = self._blocks[-2].dot, (), "endif"
        self._tokens.popleft()
        if self._tokens and self._tokens[0] in ("if", "with"):
            self._begin(is_chained=True)

    def _end(self) -> None:
        if len(self._blocks) == 1:
            raise InputError("an {{ end }} is out of place")
        block = self._blocks.pop()
        self._do(block.end)
        if block.is_chained:
            self._end()

    def _targets(self) -> tuple[list[str], bool]:
        """Takes the variables that an action sets, and tells whether it declares them."""
        for length in (2, 4):
            if len(self._tokens) > length and self._tokens[length - 1] in (":=", "="):
                *names, sign = (self._tokens.popleft() for _ in range(length))
                return names[::2], sign == ":="
        return [], False

    def _assign(self, name: str, value: str, declares: bool) -> None:
        if declares:
            self._blocks[-1].variables[name] = next(self._names)
        self._do(f"set {self._variable(name)} = {value}")

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise InputError(f"the variable {name:.40} is not defined")

    def _pipeline(self) -> str:
        """Takes commands joined by `|`. Each one's value is the last argument of the next."""
        piped: list[str] = []
        while True:
            is_call = self._tokens[0].isidentifier() and self._tokens[0] not in _CONSTANTS
            function = self._tokens.popleft() if is_call else None
            values = []
            while self._tokens and self._tokens[0][0] not in "|)":
                values.append(self._operand())
            if not function and (len(values) != 1 or piped):
                raise InputError("only a function can take arguments")
            piped = [_call(function, values + piped) if function else values[0]]
            if not self._tokens or self._tokens[0] != "|":
                return piped[0]
            self._tokens.popleft()

    def _operand(self) -> str:
        token = self._tokens.popleft()
        if token[0] in '"`':
            return repr(_string(token))
        if token[0] in "-0123456789":
            return f"({token})"
        if token[0] not in "($.":
            return _CONSTANTS.get(token) or _call(token, [])
        if token == "(":
            value, token = self._pipeline(), self._tokens.popleft()
        else:
            name = token.partition(".")[0]
            value = self._variable(name) if name else self._blocks[-1].dot
        for name in filter(None, token.split(".")[1:]):
            self.fields.add(name.lower())
            value = (
                f"go_typescript({value})" if name == "ToTypeScriptType" else f"{value}[{name!r}]"
            )
        return value

    def _write(self, value: str) -> None:
        """An older template's last turn is left open for the reply, just after `.Response`."""
        self._lines.append(
            f"{{{{- {value}{' if not is_open' if self._follows_response else ''} -}}}}"
        )

    def _do(self, *statements: str) -> None:
        self._lines += [f"{{%- {statement} -%}}" for statement in statements]


def render_go_template(
    text: str,
    *,
    system: str = "",
    prompt: str = "",
    suffix: str = "",
    think: bool | str | None = None,
) -> str:
    """What a caller's own Go template makes of one prompt. See `GoTemplate.render`."""
    try:
        template = GoTemplate(text)
    except InputError as error:
        raise InputError(f"the Go template cannot be used: {error}") from None
    return template.render(system, prompt, suffix, think)


def _items(text: str) -> Iterator[str | list[str]]:
    """A template's texts, and the tokens of each action between them."""
    place, trims = 0, False
    while True:
        opening = _OPENING.search(text, place)
        between = text[place : opening.start() if opening else None]
        between = between.lstrip(_SPACES) if trims else between
        if between := between.rstrip(_SPACES) if opening and opening[1] else between:
            yield between
        if not opening:
            return
        place, tokens = opening.end(), []
        while (found := _TOKEN.match(text, place)) and not found["closing"]:
            place = found.end()
            tokens += [] if found["space"] else [found[0]]
        if not found:
            line = text.count("\n", 0, opening.start()) + 1
            raise InputError(f"the action in line {line} is not closed, or is not understood")
        place, trims = found.end(), found[0] != "}}"
        if not opening[2]:  # a comment
            yield tokens


def _string(token: str) -> str:
    if token[0] == "`":
        return token[1:-1].replace("\r", "")
    try:
        return str(json.loads(token, strict=False))
    except ValueError:
        raise InputError(f"an escape in {token:.40} is not supported") from None


def _call(function: str, values: list[str]) -> str:
    """The Jinja for a call of one of Go's functions or Ollama's."""
    listed = ", ".join(values)
    match function, values:
        case "and" | "or", [_, *_]:
            return f"({f' {function} '.join(values)})"
        case "not", [value]:
            return f"(not {value})"
        case "eq", [left, right]:
            return f"({left} == {right})"
        case "eq", [left, _, *_]:
            return f"({left} in [{', '.join(values[1:])}])"
        case _, [left, right] if function in _COMPARISONS:
            return f"({left} {_COMPARISONS[function]} {right})"
        case "index", [_, *_]:
            return reduce("{}[{}]".format, values)
        case "len", [value] if rest := _REST_OF_MESSAGES.fullmatch(value):
            return f"(go_len({rest[1]}) - {rest[2]})"
        case ("len" | "json", [_]) | ("slice", [_, *_]):
            return f"go_{function}({listed})"
        case "print" | "printf", _:
            return f"go_{function}([{listed}])"
        case "toTypeScriptType", [value]:
            return f"go_typescript({value})"
        case _ if function in _DAYS_AGO:
            return f"go_date({_DAYS_AGO[function]})"
    raise InputError(f"{function!r:.40} with {len(values)} arguments is not supported")
