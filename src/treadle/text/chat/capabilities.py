"""What a chat template can express, found by reading it and by rendering sample chats."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from treadle.errors import TreadleError
from treadle.options.generation import EFFORT_BUDGETS
from treadle.text.chat.messages import Message, as_parts, is_quoted, with_thinking_part
from treadle.text.thinking import ThinkingTags, thinking_tags_of
from treadle.text.tool_formats import TOOL_FORMATS, tool_format_of
from treadle.text.tool_formats.base import ToolFormat
from treadle.text.tool_formats.tagged import RESPONSE_OPEN

_EFFORTS = tuple(EFFORT_BUDGETS)  # from least to most

Render = Callable[[dict[str, Any]], str]  # from the template's variables

_SAMPLE_NAME = "called8160"
_SAMPLE_THOUGHT = "thought8160"
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}


class TemplateCapabilities:
    """What one template supports. Each is tested when first needed, so a plain chat tests few."""

    def __init__(self, template: str, render: Render) -> None:
        self.template, self._render = template, render

    @cached_property
    def thinking(self) -> ThinkingTags | None:
        """The tags around reasoning, if it names any."""
        tags = thinking_tags_of(self.template)
        if tags is None or not tags.gap.isspace():
            return tags
        chat = _thoughtful_chat()
        for arguments in ({}, {"enable_thinking": False}):  # which may write an empty thought
            text = self._try(chat, None, add_generation_prompt=False, **arguments) or ""
            _, found, gap = text.partition(chat[-1]["content"])[0].rpartition(tags.close)
            if found and tags.gap.startswith(gap):
                return replace(tags, own_gap=gap)
        return tags

    @cached_property
    def reply_lead(self) -> str:
        """The whitespace between its generation prompt and a reply, which the model writes too."""
        prompt = self._try(_chat("user"))
        if not prompt or prompt[-1].isspace():
            return ""
        whole = self._try(_chat("user", "assistant"), add_generation_prompt=False) or ""
        has_own_end = prompt != self._try(_chat("user"), add_generation_prompt=False)
        reply = whole.removeprefix(prompt) if has_own_end and whole.startswith(prompt) else ""
        return reply[: len(reply) - len(reply.lstrip())]

    @cached_property
    def wants_parts(self) -> bool:
        """Whether it shows a message's text only if that comes as a list of parts."""
        [message] = _chat("user")
        return all(
            (message["content"] in (self._rendered({"messages": [given]}) or "")) == is_shown
            for given, is_shown in ((message, False), (as_parts(message), True))
        )

    @cached_property
    def wants_thinking_part(self) -> bool:
        """Whether it shows reasoning only as a part of the content."""
        chat = _thoughtful_chat()
        if not self.thinking or _SAMPLE_THOUGHT in (self._try(chat) or ""):
            return False
        text = self._try([*map(with_thinking_part, chat)]) or ""
        return self.thinking.open + _SAMPLE_THOUGHT in text

    @cached_property
    def supports_tools(self) -> bool:
        """Whether it lists the tools. One that fails on the sample does, so its error is seen."""
        if not re.search(r"\btools\b", self.template):
            return False
        chat = _chat("user")
        with_tools = self._try(chat, [_SAMPLE_TOOL])
        return with_tools is None or with_tools != self._try(chat)

    @cached_property
    def needs_full_tools(self) -> bool:
        """Whether it lists a tool only with a description, or only in OpenAI's outer object."""
        bare = {"name": _SAMPLE_NAME, "parameters": {"type": "object", "properties": {}}}
        return _SAMPLE_NAME not in (self._try(_chat("user"), [bare]) or "")

    @cached_property
    def own_tool_format(self) -> ToolFormat | None:
        """The format in which the template writes calls, if it is a known one."""
        return (
            tool_format_of(self.template)
            if self.supports_tool_calls or self.supports_tools
            else None
        )

    @cached_property
    def supports_tool_calls(self) -> bool:
        """Whether it writes an assistant's earlier calls."""
        return "tool_calls" in self.template or _SAMPLE_NAME in (self._try_call({}) or "")

    @property
    def tool_format(self) -> ToolFormat:
        """The format in which the model is asked to call tools."""
        return (self.supports_tools and self.own_tool_format) or TOOL_FORMATS["hermes"]

    @cached_property
    def wants_argument_text(self) -> bool:
        """Whether it takes a call's arguments only as a string of JSON, and not as a dict."""
        if self.own_tool_format or self._try_call({"key": "a"}) is not None:
            return False
        return self._try_call('{"key": "a"}') is not None

    @cached_property
    def refuses_system(self) -> bool:
        """Whether it raises an error at a leading system message."""
        return self._try(_chat("system", "user")) is None and self._shows("user")

    @cached_property
    def shows_system(self) -> bool:
        """Whether a leading system message reaches the prompt."""
        return self._shows("system", "user")

    @cached_property
    def needs_user_for_system(self) -> bool:
        """Whether it refuses or drops a system message that no user message follows."""
        return not self._shows("system") and self.shows_system

    @cached_property
    def needs_user_for_assistant(self) -> bool:
        """Whether it refuses or drops an assistant's message that no user message precedes."""
        return not self._shows("assistant") and self._shows("user", "assistant")

    @property
    def knows_results_by_tags(self) -> bool:
        """Whether it takes a user's turn within `<tool_response>` for a tool's result."""
        return "startswith" in self.template and RESPONSE_OPEN in self.template

    @cached_property
    def takes_late_system(self) -> bool:
        """Whether a system message may come after the start."""
        return self._takes_late("system")

    @cached_property
    def takes_late_developer(self) -> bool:
        """Whether a developer message may come after the start."""
        return self._takes_late("developer")

    @cached_property
    def takes_two_users(self) -> bool:
        """Whether two user messages may come in a row."""
        return self._shows("user", "user", in_order=True)

    @property
    def takes_developer(self) -> bool:
        """Whether it names the `developer` role."""
        return is_quoted("developer", self.template)

    def thinking_arguments(self, effort: str | None, budget: int | None) -> dict[str, Any]:
        """The template arguments for a reasoning effort and a thinking budget.

        An effort that the template does not name becomes the nearest that it does.
        """
        if effort is None and budget is None:
            return {}
        tags = self.thinking
        arguments: dict[str, Any] = {"enable_thinking": budget != 0}
        if tags:
            arguments[tags.switch] = budget != 0
        known = tags.efforts if tags else ()
        if known and budget == 0:
            effort = effort or "none"
        if effort is not None:
            named = known or [name for name in _EFFORTS if is_quoted(name, self.template)]
            choices = named if len(named) > 1 else _EFFORTS  # one alone is only a default
            arguments["reasoning_effort"] = min(
                (name for name in choices if name != "none" or effort == "none"),
                key=lambda name: abs(_EFFORTS.index(name) - _EFFORTS.index(effort)),
            )
        return arguments

    def _takes_late(self, role: str) -> bool:
        """Whether a later message in this role stays in place, and changes nothing before it."""
        for lead in (("user",), ("system", "user")):
            roles = (*lead, role, "assistant", role, "user")
            start = _chat(*lead)
            texts = [self._try(chat) or "" for chat in (start, _chat(*roles))]
            beginnings = {text.partition(start[-1]["content"])[0] for text in texts}
            if len(beginnings) > 1 or not self._shows(*roles, in_order=True):
                return False
        return True

    def _shows(self, *roles: str, in_order: bool = False) -> bool:
        """Whether each message of a sample chat with these roles reaches the prompt."""
        chat = _chat(*roles)
        text = self._try(chat) or ""
        places = [text.find(message["content"]) for message in chat]
        return min(places) >= 0 and (not in_order or places == sorted(places))

    def _try_call(self, arguments: object) -> str | None:
        function = {"name": _SAMPLE_NAME, "arguments": arguments}
        call = {"id": "a" * 9, "type": "function", "function": function}
        caller = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._try([*_chat("user"), caller], [_SAMPLE_TOOL])

    def _try(
        self, chat: list[Message], tools: list[dict[str, Any]] | None = None, **arguments: object
    ) -> str | None:
        messages = [*map(as_parts, chat)] if self.wants_parts else chat
        return self._rendered({"messages": messages, "tools": tools, **arguments})

    def _rendered(self, variables: dict[str, Any]) -> str | None:
        try:
            return self._render(variables)
        except TreadleError:
            return None


def _chat(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"8160{index}4927"} for index, role in enumerate(roles)]


def _thoughtful_chat() -> list[Message]:
    question, answer = _chat("user", "assistant")
    return [question, answer | dict.fromkeys(("thinking", "reasoning_content"), _SAMPLE_THOUGHT)]
