"""From messages to the text and ids of a prompt."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.errors import InputError, ModelError
from treadle.text.checks import checked_text, one_line
from treadle.text.escaping import ControlEscaper
from treadle.text.messages import checked_messages, checked_tools, plain_data
from treadle.text.tokenizer import Tokenizer

TEMPLATE_NAMES = ("llama-2", "llama-3", "mistral", "chatml")
_NAMES = ", ".join(TEMPLATE_NAMES)
_NOT_ARGUMENTS = ("messages", "tools", "continue_final_message")


class ChatFormat:
    """A tokenizer with a chat template: its own, or `template`, a name or a template's text."""

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._is_override = template is not None
        self._templates = tokenizer._templates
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
        """The prompt's text, as Transformers' `apply_chat_template` gives it."""
        template = self._select(tools)
        template_args["add_generation_prompt"] = add_generation_prompt
        variables = _variables(template, messages, tools, template_args)
        return self._render(template, variables)

    def encode(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> list[int]:
        """The prompt's ids. Unless `parse_special`, only the template can write control tokens."""
        template = self._select(tools)
        variables = _variables(template, messages, tools, template_args)
        codec = self._tokenizer._codec
        if parse_special:
            return codec.encode(self._render(template, variables))
        escaped = {
            # Arguments such as `bos_token` are there to spell a control token.
            name: value if name.endswith("_token") else self._escaper.escape(value)
            for name, value in variables.items()
        }
        text = self._render(template, escaped)
        if self._escaper.is_escaped(text):
            return codec.encode_parts(self._escaper.split(text))
        return codec.encode(text)

    @cached_property
    def _escaper(self) -> ControlEscaper:
        return ControlEscaper(self._tokenizer._codec.controls)

    def _resolve(self, template: str) -> str:
        if template in self._templates:
            return self._templates[template]
        if template in TEMPLATE_NAMES:
            return (Path(__file__).parent / "templates" / f"{template}.jinja").read_text("utf-8")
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
        if self._templates.keys() - {"default"}:
            raise ModelError(
                "this model has no default chat template: set chat_template (--chat-template) to "
                f"one of its own, {', '.join(self._templates)}"
            )
        raise ModelError(
            f"this model has no chat template: set chat_template (--chat-template) to one of "
            f"{_NAMES} or to a template's text, or continue plain text with generate() or --raw"
        )

    def _render(self, template: str, variables: dict[str, Any]) -> str:
        from treadle.text.sandbox import compile_template  # Jinja is slow to import

        try:
            compiled = compile_template(template)
        except Exception as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            kind = InputError if self._is_override else ModelError
            raise kind(f"the chat template is not valid Jinja{line}: {one_line(error)}") from error
        try:
            text = compiled.render({**self._tokenizer._named_tokens, **variables})
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"the chat template failed: {one_line(error)}") from error
        return checked_text(text, "the chat template's output")


def _variables(template: str, messages: Any, tools: Any, template_args: Any) -> dict[str, Any]:
    arguments = {} if template_args is None else plain_data(template_args, "the template arguments")
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise InputError("the template arguments must be a dict with strings for keys")
    for name in _NOT_ARGUMENTS:
        if name in arguments:
            raise InputError(f"{name} is not supported as a template argument")
    return {
        "add_generation_prompt": True,
        "documents": None,
        **arguments,
        "messages": checked_messages(messages, template),
        "tools": checked_tools(tools),
    }
