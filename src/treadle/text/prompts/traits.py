"""What a chat template can express, found by reading it and by trying it."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from treadle.errors import TreadleError
from treadle.text.constraining.constraints import EFFORTS
from treadle.text.forms import RESPONSE_OPEN, CallForm, call_form_of, thinking_of
from treadle.text.prompts.messages import is_quoted

Message = dict[str, Any]
Render = Callable[[list[Message], list[dict[str, Any]] | None], str]

_CALLED = "called8160"
_TOOL = {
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


class Traits:
    """Each trial is made when it is first needed, so a plain chat needs few or none."""

    def __init__(self, template: str, render: Render) -> None:
        self.template, self._render = template, render
        self.thinking = thinking_of(template)

    @cached_property
    def shows_tools(self) -> bool:
        """A template that fails on the trial gets the tools, and can say what it objects to."""
        if not re.search(r"\btools\b", self.template):
            return False
        chat = _chat("user")
        with_tools = self._try(chat, [_TOOL])
        return with_tools is None or with_tools != self._try(chat)

    @cached_property
    def own_form(self) -> CallForm | None:
        return call_form_of(self.template) if self.shows_calls or self.shows_tools else None

    @cached_property
    def shows_calls(self) -> bool:
        return "tool_calls" in self.template or _CALLED in (self._try_call({}) or "")

    @property
    def form(self) -> CallForm:
        """The form in which the model is asked to call tools."""
        return (self.shows_tools and self.own_form) or CallForm.HERMES

    @cached_property
    def wants_argument_text(self) -> bool:
        """Most templates take a call's arguments as a dict, and a few only as a string of JSON."""
        if self.own_form or self._try_call({"key": "a"}) is not None:
            return False
        return self._try_call('{"key": "a"}') is not None

    @cached_property
    def refuses_system(self) -> bool:
        return self._try(_chat("system", "user")) is None and self._shows("user")

    @cached_property
    def shows_system(self) -> bool:
        return self._shows("system", "user")

    @cached_property
    def needs_user_for_system(self) -> bool:
        return not self._shows("system") and self.shows_system

    @cached_property
    def needs_user_for_assistant(self) -> bool:
        return not self._shows("assistant") and self._shows("user", "assistant")

    @property
    def knows_results_by_tags(self) -> bool:
        """It takes a user's turn within `<tool_response>` for a tool's result."""
        return "startswith" in self.template and RESPONSE_OPEN in self.template

    @cached_property
    def takes_late_system(self) -> bool:
        return self._takes_late("system")

    @cached_property
    def takes_late_developer(self) -> bool:
        return self._takes_late("developer")

    @cached_property
    def takes_two_users(self) -> bool:
        return self._shows("user", "user", in_order=True)

    @property
    def takes_developer(self) -> bool:
        return is_quoted("developer", self.template)

    def thinking_arguments(self, effort: str | None, budget: int | None) -> dict[str, Any]:
        """An effort that the template does not name becomes the nearest that it does."""
        if effort is None and budget is None:
            return {}
        arguments: dict[str, Any] = {"enable_thinking": budget != 0}
        if effort is not None:
            named = [name for name in EFFORTS if is_quoted(name, self.template)]
            choices = named if len(named) > 1 else EFFORTS  # one alone is only a default
            arguments["reasoning_effort"] = min(
                (name for name in choices if name != "none" or effort == "none"),
                key=lambda name: abs(EFFORTS.index(name) - EFFORTS.index(effort)),
            )
        return arguments

    def _takes_late(self, role: str) -> bool:
        """Whether such a message stays in its place, and changes nothing before it."""
        for lead in (("user",), ("system", "user")):
            roles = (*lead, role, "assistant", role, "user")
            start = _chat(*lead)
            texts = [self._try(chat) or "" for chat in (start, _chat(*roles))]
            beginnings = {text.partition(start[-1]["content"])[0] for text in texts}
            if len(beginnings) > 1 or not self._shows(*roles, in_order=True):
                return False
        return True

    def _shows(self, *roles: str, in_order: bool = False) -> bool:
        chat = _chat(*roles)
        text = self._try(chat) or ""
        places = [text.find(message["content"]) for message in chat]
        return min(places) >= 0 and (not in_order or places == sorted(places))

    def _try_call(self, arguments: object) -> str | None:
        function = {"name": _CALLED, "arguments": arguments}
        call = {"id": "a" * 9, "type": "function", "function": function}
        caller = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._try([*_chat("user"), caller], [_TOOL])

    def _try(self, chat: list[Message], tools: list[dict[str, Any]] | None = None) -> str | None:
        try:
            return self._render(chat, tools)
        except TreadleError:
            return None


def _chat(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"8160{index}4927"} for index, role in enumerate(roles)]
