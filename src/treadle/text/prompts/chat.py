"""From messages to the text and ids of a prompt."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import InputError, ModelError, TreadleError
from treadle.text.checks import checked_text, one_line
from treadle.text.prompts.escaping import ControlEscaper
from treadle.text.prompts.messages import checked_messages, checked_tools, plain_data
from treadle.text.tokenizing.tokenizer import Tokenizer

if TYPE_CHECKING:  # traits and histories are imported by the first chat
    from treadle.text.prompts.traits import Traits

TEMPLATE_NAMES = ("llama-2", "llama-3", "mistral", "chatml")
_NAMES = ", ".join(TEMPLATE_NAMES)
_NOT_ARGUMENTS = ("messages", "tools", "continue_final_message")
_DEFAULTS = {"add_generation_prompt": True, "documents": None}


class ChatFormat:
    """A tokenizer with a chat template: its own, or `template`, a name or a template's text."""

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._is_override = template is not None
        self._templates = tokenizer._templates
        self._traits: dict[str, Traits] = {}  # by template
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
        traits = self.traits(tools)
        template_args["add_generation_prompt"] = add_generation_prompt
        continues = template_args.pop("continue_final_message", False)
        return self._prompt(traits, _variables(traits, messages, tools, template_args), continues)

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
        traits = self.traits(tools)
        variables = _variables(traits, messages, tools, template_args)
        codec = self._tokenizer._codec
        if parse_special:
            check(text := self._prompt(traits, variables, continues))
            return codec.encode(text)
        escaped = {
            # Arguments such as `bos_token` are there to spell a control token.
            name: value if name.endswith("_token") else self._escaper.escape(value)
            for name, value in variables.items()
        }
        text = self._prompt(traits, escaped, continues)
        check(self._escaper.unescaped(text))
        if self._escaper.is_escaped(text):
            return codec.encode_parts(self._escaper.split(text))
        return codec.encode(text)

    def traits(self, tools: object = None) -> "Traits":
        """Of the template for a chat with these tools."""
        from treadle.text.prompts.traits import Traits

        template = self._select(tools)
        if template not in self._traits:
            # Not a method, which would make a cycle and keep the tokenizer in memory.
            render = partial(_trial, template, self._tokenizer.special_tokens)
            self._traits[template] = Traits(template, render)
        return self._traits[template]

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

    def _prompt(self, traits: "Traits", variables: dict[str, Any], continues: bool) -> str:
        from treadle.text.prompts.history import adapted, finished, left_open

        messages, tools = adapted(variables["messages"], variables["tools"], traits)
        variables = {**self._tokenizer.special_tokens, **variables, "tools": tools}
        if continues:
            messages, variables["add_generation_prompt"] = left_open(messages), False
        fault = InputError if self._is_override else ModelError
        text = _render(traits.template, variables | {"messages": messages}, fault)
        return finished(text, continues)


def _render(template: str, variables: dict[str, Any], fault: type[TreadleError]) -> str:
    """`fault` is raised for a template that is wrong whatever the messages are."""
    from treadle.text.prompts.sandbox import compile_template, render  # Jinja is slow to import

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


def _trial(template: str, named_tokens: Mapping[str, str], messages: object, tools: object) -> str:
    variables = {**named_tokens, **_DEFAULTS, "messages": messages, "tools": tools}
    return _render(template, variables, ModelError)


def _variables(traits: "Traits", messages: Any, tools: Any, template_args: Any) -> dict[str, Any]:
    from treadle.text.prompts.history import with_plain_calls

    arguments = {} if template_args is None else plain_data(template_args, "the template arguments")
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise InputError("the template arguments must be a dict with strings for keys")
    for name in _NOT_ARGUMENTS:
        if name in arguments:
            raise InputError(f"{name} is not supported as a template argument")
    return {
        **_DEFAULTS,
        **arguments,
        "messages": with_plain_calls(checked_messages(messages, traits.template), traits),
        "tools": checked_tools(tools),
    }
