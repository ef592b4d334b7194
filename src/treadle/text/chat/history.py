"""Rewrites a conversation, where it must, into one that its template can express."""

import json
import os
from itertools import takewhile
from typing import Any

from treadle.errors import InputError
from treadle.text.chat.capabilities import TemplateCapabilities
from treadle.text.chat.messages import Message, as_parts, joined_parts, with_thinking_part
from treadle.text.tool_formats.base import Function, ToolFormat
from treadle.text.tool_formats.tagged import CALL_CLOSE, CALL_OPEN, RESPONSE_CLOSE, RESPONSE_OPEN

Tools = list[dict[str, Any]] | None

_INSTRUCTIONS = ("system", "developer")
_KEY = str(int.from_bytes(b"\1" + os.urandom(16)))  # random, so that no text has it
_OPEN_END = f"({_KEY})"
# Qwen's templates drop all reasoning before the last user message, unless that looks like a tool's
# result. So a system message passes for one while it is rendered.
_DISGUISE = RESPONSE_OPEN + _KEY, _KEY + RESPONSE_CLOSE

_TOOL_PROMPT = f"""You can call these functions, each described by a JSON schema:
<tools>
{{tools}}
</tools>
To call one, write its name and arguments like this, and then wait for its result:
{CALL_OPEN}
{{{{"name": "the function's name", "arguments": {{{{"an argument's name": "its value"}}}}}}}}
{CALL_CLOSE}
If no function is needed, answer in the usual way."""


def adapted(
    messages: list[Message], tools: Tools, caps: TemplateCapabilities
) -> tuple[list[Message], Tools]:
    """The messages and tools that the template can express. Pass its text to `finished`."""
    messages = [_with_known_role(message, i > 0, caps) for i, message in enumerate(messages)]
    has_calls = any("tool_calls" in message for message in messages)
    lends_prompt = bool(tools) and not caps.supports_tools
    if lends_prompt or (has_calls and not caps.supports_tool_calls):
        messages = _with_calls_as_text(messages, caps.tool_format)
    if tools and lends_prompt:
        messages, tools = _with_tool_prompt(messages, tools), None
    elif tools:
        tools = [*map(_in_full, tools)] if caps.needs_full_tools else tools
        tools = [*map(caps.tool_format.listed, tools)]
    if any(m["role"] == "system" for m in messages[1:]) and not caps.takes_late_system:
        messages = _without_late_system(messages, caps)
    if messages[0]["role"] == "system" and (
        caps.refuses_system or (lends_prompt and not caps.shows_system)
    ):
        first, rest = messages[0] | {"role": "user"}, messages[1:]
        is_question = rest and rest[0]["role"] == "user"
        messages = [_joined(first, rest[0]), *rest[1:]] if is_question else [first, *rest]
    return _with_question([_flattened(message) for message in messages], caps), tools


def left_open(messages: list[Message]) -> list[Message]:
    """Marks the end of the last message, where `finished` then cuts the text."""
    if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        raise InputError("continue_final_message needs an assistant's text as the last message")
    return [*messages[:-1], _flattened(_joined(messages[-1], {"content": _OPEN_END}, ""))]


def with_wanted_parts(messages: list[Message], caps: TemplateCapabilities) -> list[Message]:
    """Makes parts of the text and the reasoning, for a template that shows them only so."""
    if any("reasoning_content" in m for m in messages) and caps.wants_thinking_part:
        messages = [*map(with_thinking_part, messages)]
    return [*map(as_parts, messages)] if caps.wants_parts else messages


def finished(text: str, is_left_open: bool) -> str:
    """Removes from a rendered prompt the marks that `adapted` and `left_open` put in."""
    if is_left_open:
        text, found, _ = text.partition(_OPEN_END)
        if not found:
            raise InputError("the chat template leaves out the message that is to be continued")
    return text.replace(_DISGUISE[0], "").replace(_DISGUISE[1], "")


def _in_full(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool in OpenAI's outer object, and with a description if only an empty one."""
    outer = tool if "function" in tool else {"type": "function", "function": tool}
    if not isinstance(function := outer["function"], dict):
        return tool
    return outer | {"function": function | {"description": function.get("description") or ""}}


def _with_known_role(message: Message, is_late: bool, caps: TemplateCapabilities) -> Message:
    """Makes a `developer` message a system one, unless the template takes it at its place."""
    if message["role"] != "developer":
        return message
    is_known = caps.takes_developer and (not is_late or caps.takes_late_developer)
    return message if is_known else message | {"role": "system"}


def _with_question(messages: list[Message], caps: TemplateCapabilities) -> list[Message]:
    """Adds an empty user message, for a template that refuses or drops a chat without one."""
    if any(m["role"] == "user" and not _passes_for_result(m, caps) for m in messages):
        return messages
    leading = list(takewhile(lambda message: message["role"] in _INSTRUCTIONS, messages))
    rest = messages[len(leading) :]
    if caps.needs_user_for_assistant if rest else caps.needs_user_for_system:
        return [*leading, {"role": "user", "content": ""}, *rest]
    return messages


def _passes_for_result(message: Message, caps: TemplateCapabilities) -> bool:
    text = content.strip() if isinstance(content := message.get("content"), str) else ""
    is_tagged = text.startswith(RESPONSE_OPEN) and text.endswith(RESPONSE_CLOSE)
    return is_tagged and caps.knows_results_by_tags


def _with_calls_as_text(messages: list[Message], tool_format: ToolFormat) -> list[Message]:
    """Writes calls into the text, in the template's format if that can be written.

    Otherwise calls and results are written in Hermes's, which many models know.
    """
    result: list[Message] = []
    follows_result, is_hermes = False, tool_format.written([]) is None
    for given in messages:
        message = {key: value for key, value in given.items() if key != "tool_calls"}
        message.setdefault("content", "")
        if calls := [_function_of(call) for call in given.get("tool_calls", ())]:
            text = tool_format.written(calls) or "\n".join(map(_hermes_call, calls))
            message = _joined(message, {"content": text}, "\n" if is_hermes else "")
        if message["role"] == "tool" and is_hermes:
            message = _as_user(message, f"{RESPONSE_OPEN}\n", f"\n{RESPONSE_CLOSE}")
        if follows_result and message["role"] == "user":
            message = _joined(result.pop(), message, "\n")
        result.append(message)
        follows_result = is_hermes and given["role"] == "tool"
    return result


def _function_of(call: dict[str, Any]) -> Function:
    return {key: call.get("function", call)[key] for key in ("name", "arguments")}


def _hermes_call(call: Function) -> str:
    return f"{CALL_OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CALL_CLOSE}"


def _with_tool_prompt(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    prompt = {"role": "system", "content": _TOOL_PROMPT.format(tools=listing)}
    if messages[0]["role"] in _INSTRUCTIONS:
        return [_joined(messages[0], prompt), *messages[1:]]
    return [prompt, *messages]


def _without_late_system(messages: list[Message], caps: TemplateCapabilities) -> list[Message]:
    """Makes later system messages the user's, in place: moving one would change all after it."""
    leading = list(takewhile(lambda message: message["role"] in _INSTRUCTIONS, messages))
    result = leading[:1]
    for message in leading[1:]:
        result[0] = _joined(result[0], message)
    may_disguise = caps.knows_results_by_tags
    follows_note = False
    for message in _after_results(messages[len(leading) :]):
        is_note = message["role"] == "system"
        if is_note:
            message = _as_user(message, "<system>\n", "\n</system>")
        if is_note and caps.thinking and not may_disguise and result[-1]["role"] == "tool":
            result.append(_joined(result.pop(), message))  # a user's turn could drop the reasoning
        elif caps.takes_two_users:
            result.append(_as_user(message, *_DISGUISE) if is_note and may_disguise else message)
        elif message["role"] == "user" and (is_note or follows_note):
            is_new_turn = result[-1]["role"] == "assistant"
            result.append(message if is_new_turn else _joined(result.pop(), message))
        else:
            result.append(message)
        follows_note = is_note
    return result


def _after_results(messages: list[Message]) -> list[Message]:
    """Moves system messages past tool results, as nothing may part those from their calls."""
    result: list[Message] = []
    notes: list[Message] = []
    for message in messages:
        if message["role"] == "system":
            notes.append(message)
        elif message["role"] == "tool" and result:
            result.append(message)
        else:
            result += [*notes, message]
            notes = []
    return result + notes


def _as_user(message: Message, before: str, after: str) -> Message:
    opened = _joined({"role": "user", "content": before}, message, "")
    return _joined(opened, {"content": after}, "")


def _joined(first: Message, second: Message, gap: str = "\n\n") -> Message:
    """The first message, with the content of both.

    That is a tuple until it is flattened, so that joining many messages copies no text twice.
    """
    contents = [content for m in (first, second) if (content := m.get("content"))]
    content = (contents[0], gap, contents[1]) if len(contents) > 1 else next(iter(contents), "")
    return first | {"content": content}


def _flattened(message: Message) -> Message:
    """Joins the content that `_joined` left as nested tuples."""
    if not isinstance(message.get("content"), tuple):
        return message
    parts: list[dict[str, str]] = []
    pending = [message["content"]]
    while pending:
        if isinstance(content := pending.pop(), tuple):
            pending += reversed(content)
        else:
            parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": joined_parts(parts)}
