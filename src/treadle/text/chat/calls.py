"""Gives a conversation's tool calls and results the shape that its template expects."""

import json
from typing import Any

from treadle.errors import InputError
from treadle.text.chat.capabilities import TemplateCapabilities
from treadle.text.chat.messages import REASONING_FIELDS, Message
from treadle.text.checks import plain_data
from treadle.text.tool_formats.base import ID_LENGTH
from treadle.text.tools import call_id


def with_plain_calls(messages: list[Message], caps: TemplateCapabilities) -> list[Message]:
    """Gives tool calls and results the types and fields that the template expects."""
    if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return messages
    tool_format = caps.own_tool_format
    last_question = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
    result = []
    for index, given in enumerate(messages):
        message = dict(given)
        calls = [
            _plain_call(call, f"messages[{index}].tool_calls", caps)
            for call in message.get("tool_calls", ())
        ]
        if tool_format and tool_format.needs_short_ids:
            calls = [call | {"id": _short_id(call.get("id"))} for call in calls]
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))
        if tool_format:
            message.setdefault("content", "")
        if calls and tool_format and tool_format.needs_calls_without_text:
            message = _without_text(message, is_current=index > last_question)
        if not calls:
            result.append({key: value for key, value in message.items() if key != "tool_calls"})
        elif tool_format and tool_format.one_call_per_message:
            result.append(message | {"tool_calls": calls[:1]})
            bare = {"role": message["role"], "content": ""}
            result += [bare | {"tool_calls": [call]} for call in calls[1:]]
        else:
            result.append(message | {"tool_calls": calls})
    if tool_format and tool_format.needs_result_after_call:
        return _with_results_after_calls(result)
    return result


def _plain_call(call: dict[str, Any], where: str, caps: TemplateCapabilities) -> dict[str, Any]:
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"each call in {where} must have a function with a name")
    arguments = function.get("arguments")
    if caps.wants_argument_text:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {}, ensure_ascii=False)
    elif isinstance(arguments, str | None):
        arguments = _decoded(arguments or "{}")
    function = {"name": function["name"], **function, "arguments": arguments}
    if "function" in call:
        return call | {"function": function}
    # Some templates look for its fields only inside "function", and others also beside it.
    return function | {"function": function} if caps.own_tool_format else function


def _decoded(text: str) -> dict[str, Any]:
    """Parses a call's arguments. Cut or garbled ones are wrapped, so that the chat can go on."""
    try:
        value = plain_data(json.loads(text), "arguments")
    except (InputError, ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"unparsed": text}


def _short_id(given: object) -> str:
    text = str(given)
    is_fit = len(text) == ID_LENGTH and text.isascii() and text.isalnum()
    return text if is_fit else call_id(text.encode())


def _without_text(message: Message, is_current: bool) -> Message:
    """A message with calls, for a template that cannot put both text and reasoning before them.

    In the current turn the text joins the reasoning. In an earlier one, the reasoning goes.
    """
    text, reasoning = message.get("content"), message.get("reasoning_content")
    if not (text and isinstance(text, str)):
        return message
    if not is_current:
        return {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    thought = f"{reasoning}\n\n{text}" if reasoning else text
    return message | {"content": ""} | dict.fromkeys(REASONING_FIELDS, thought)


def _with_results_after_calls(messages: list[Message]) -> list[Message]:
    """Moves each result to just after its call, given one call in a message.

    A result whose id is unknown answers the first call that has no result yet.
    """
    groups: list[list[Message]] = []
    waiting: dict[int, list[Message]] = {}  # the groups of calls without a result, by their place
    places: dict[str, int] = {}  # by the call's id
    for message in messages:
        if message["role"] == "tool" and waiting:
            place = places.get(str(message.get("tool_call_id")))
            waiting.pop(place if place in waiting else next(iter(waiting))).append(message)
            continue
        groups.append([message])
        if "tool_calls" in message:
            waiting[len(groups)] = groups[-1]
            if (identity := message["tool_calls"][0].get("id")) is not None:
                places[str(identity)] = len(groups)
        elif message["role"] in ("user", "assistant"):
            waiting.clear()
    return [message for group in groups for message in group]
