"""Applies a chat template: from messages to the text and ids of a prompt."""

import os
import re
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from treadle.errors import InputError, ModelError, TreadleError
from treadle.text.chat.capabilities import TemplateCapabilities
from treadle.text.chat.messages import checked_messages
from treadle.text.checks import checked_text, one_line, plain_data
from treadle.text.tokenizer.base import Tokenizer
from treadle.text.tools import checked_tools

Presets = Callable[[Sequence[Mapping[str, Any]]], Sequence[Mapping[str, Any]]]

TEMPLATE_NAMES = ("llama-2", "llama-3", "mistral", "chatml")
_NAMES = ", ".join(TEMPLATE_NAMES)
_NOT_ARGUMENTS = ("messages", "tools", "continue_final_message")
_DEFAULTS = {"add_generation_prompt": True, "documents": None}
_DIGITS = 7  # of the highest code point


class ChatTemplate:
    """Makes prompts with a tokenizer's own chat template, or `template`: a name or Jinja text.

    `presets` adds to each conversation the messages that are stored with the model.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, presets: Presets | None = None
    ) -> None:
        self._tokenizer, self._presets = tokenizer, presets or list
        self._is_override = template is not None
        self._templates = tokenizer.chat_templates
        self._capabilities: dict[str, TemplateCapabilities] = {}  # by template
        if template is not None:
            self._templates = {"default": self._resolve(checked_text(template, "chat_template"))}

    @property
    def template(self) -> str | None:
        """The text of the template for a chat without tools."""
        return self._templates.get("default")

    def render(
        self,
        messages: Sequence[Any],
        add_generation_prompt: bool = True,
        tools: Sequence[Any] | None = None,
        **template_args: Any,
    ) -> str:
        """The prompt's text, as Transformers gives it if the template can express the messages."""
        caps = self.capabilities(tools)
        template_args["add_generation_prompt"] = add_generation_prompt
        continues = template_args.pop("continue_final_message", False)
        variables = _variables(caps, messages, tools, template_args, self._presets)
        return self._prompt(caps, variables, continues)

    def encode(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        continues: bool = False,
        check: Callable[[str], None] = lambda text: None,
    ) -> list[int]:
        """The prompt's ids. Unless `parse_special`, only the template can write control tokens.

        If it `continues`, the prompt ends inside the last message, for the reply to go on with.
        `check` can refuse the text before it is tokenised, which takes far longer than rendering.
        """
        caps = self.capabilities(tools)
        variables = _variables(caps, messages, tools, template_args, self._presets)
        codec = self._tokenizer.codec
        if parse_special:
            check(text := self._prompt(caps, variables, continues))
            return codec.encode(text)
        escaped = {
            # Arguments such as `bos_token` are there to spell a control token.
            name: value if name.endswith("_token") else self._escaper.escape(value)
            for name, value in variables.items()
        }
        text = self._prompt(caps, escaped, continues)
        check(self._escaper.unescaped(text))
        if self._escaper.is_escaped(text):
            return codec.encode_parts(self._escaper.split(text))
        return codec.encode(text)

    def capabilities(self, tools: object = None) -> TemplateCapabilities:
        """What the template for a chat with these tools can express."""
        template = self._select(tools)
        if template not in self._capabilities:
            # Not a method, which would make a cycle and keep the tokenizer in memory.
            render = partial(_render_sample, template, self._tokenizer.special_tokens)
            self._capabilities[template] = TemplateCapabilities(template, render)
        return self._capabilities[template]

    @cached_property
    def _escaper(self) -> "_ControlEscaper":
        return _ControlEscaper(self._tokenizer.codec.controls)

    def _resolve(self, template: str) -> str:
        if template in self._templates:
            return self._templates[template]
        if template in TEMPLATE_NAMES:
            return packaged_template(template)
        if "{{" not in template and "{%" not in template:
            raise InputError(
                f"chat_template must be a Jinja template's text or one of {_NAMES}, "
                f"not {template!r:.80}"
            )
        return template

    def _select(self, tools: object) -> str:
        if tools is not None and "tool_use" in self._templates:
            return self._templates["tool_use"]
        if self.template:
            return self.template
        if refusal := self._tokenizer.template_refusal:
            own = ", or to gguf for the one in its file" if "gguf" in self._templates else ""
            raise ModelError(
                f"{refusal}: set chat_template (--chat-template) to its publisher's Jinja "
                f"template{own}"
            )
        if self._templates.keys() - {"default"}:
            raise ModelError(
                "this model has no default chat template: set chat_template (--chat-template) to "
                f"one of its own, {', '.join(self._templates)}"
            )
        raise ModelError(
            f"this model has no chat template: set chat_template (--chat-template) to one of "
            f"{_NAMES} or to a template's text, or continue plain text with generate() or --raw"
        )

    def _prompt(
        self, caps: TemplateCapabilities, variables: dict[str, Any], continues: bool
    ) -> str:
        from treadle.text.chat.history import adapted, finished, left_open, with_wanted_parts

        messages, tools = adapted(variables["messages"], variables["tools"], caps)
        variables = {**self._tokenizer.special_tokens, **variables, "tools": tools}
        if continues:
            messages, variables["add_generation_prompt"] = left_open(messages), False
        messages = with_wanted_parts(messages, caps)
        fault = InputError if self._is_override else ModelError
        text = render_text(caps.template, variables | {"messages": messages}, fault)
        return finished(text, continues)


def packaged_template(name: str) -> str:
    """The text of a template that comes with Treadle."""
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text("utf-8")


def render_text(template: str, variables: dict[str, Any], fault: type[TreadleError]) -> str:
    """Renders in the sandbox. A template that does not compile raises `fault`."""
    from treadle.text.chat.sandbox import compile_template, render  # Jinja is slow to import

    try:
        compiled = compile_template(template)
    except Exception as error:
        line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        raise fault(f"the chat template is not valid Jinja{line}: {one_line(error)}") from error
    try:
        text = render(compiled, variables)
    except Exception as error:  # a template can fail in any way that Python can
        raise InputError(f"the chat template failed: {one_line(error)}") from error
    return checked_text(text, "the chat template's output")


def _render_sample(template: str, named_tokens: Mapping[str, str], given: dict[str, Any]) -> str:
    return render_text(template, {**named_tokens, **_DEFAULTS, "tools": None, **given}, ModelError)


def _variables(
    caps: TemplateCapabilities, messages: Any, tools: Any, template_args: Any, presets: Presets
) -> dict[str, Any]:
    """The checked variables that the template is rendered with."""
    from treadle.text.chat.calls import with_plain_calls

    arguments = {} if template_args is None else plain_data(template_args, "the template arguments")
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise InputError("the template arguments must be a dict with strings for keys")
    for name in _NOT_ARGUMENTS:
        if name in arguments:
            raise InputError(f"{name} is not supported as a template argument")
    whole = [*map(dict, presets(checked_messages(messages, caps.template)))]
    return {
        **_DEFAULTS,
        **arguments,
        "messages": with_plain_calls(whole, caps),
        "tools": checked_tools(tools),
    }


class _ControlEscaper:
    """Keeps the control tokens that a message spells apart from those that the template writes.

    Before rendering, the first character of each spelling in the caller's text gives way to a code.
    What spells a control token afterwards is the template's. The codes are digits, which pass
    unchanged through `tojson`, `trim` and `upper`, and begin with a random key.
    """

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._initials = {spelling[0] for spelling in controls}
        self._sorted = sorted(controls)
        self._longest = max(map(len, controls), default=0)
        spellings = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        self._spelling = re.compile(f"({spellings or '(?!)'})")
        self._key = str(int.from_bytes(b"\1" + os.urandom(16)))
        self._code = re.compile(rf"{self._key}(\d{{{_DIGITS}}})")

    def escape(self, value: Any) -> Any:
        """A copy of plain data with every string escaped."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.escape, value))
        return value

    def is_escaped(self, rendered: str) -> bool:
        return self._key in rendered

    def unescaped(self, rendered: str) -> str:
        return self._code.sub(lambda code: chr(int(code[1])), rendered)

    def split(self, rendered: str) -> list[str | int]:
        """The template's control ids, and the texts between them with their codes undone."""
        return [
            self._controls[part] if i % 2 else self.unescaped(part)
            for i, part in enumerate(self._spelling.split(rendered))
            if part
        ]

    def _escape_text(self, text: str) -> str:
        starts = set()
        found = self._spelling.search(text)
        while found:
            starts.add(found.start())
            found = self._spelling.search(text, found.start() + 1)  # spellings may overlap
        # Whatever the template puts next could finish a spelling that the text only begins.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start] in self._initials and self._is_beginning(text[start:end]):
                starts.add(start)
        parts, done = [], 0
        for start in sorted(starts):
            parts += [text[done:start], f"{self._key}{ord(text[start]):0{_DIGITS}}"]
            done = start + 1
        return "".join(parts) + text[done:]

    def _is_beginning(self, text: str) -> bool:
        """Whether a longer control token's spelling begins with this text."""
        after = bisect(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)
