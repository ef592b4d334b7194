"""Ollama's `/api/chat`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Annotated, Any

from fastapi import Response
from pydantic import AfterValidator, Field

import treadle
from treadle.server.api import JsonApi, json_response
from treadle.server.api_error import ApiError
from treadle.server.handler import GenerationHandler
from treadle.server.json_text import parse_json
from treadle.server.protocols import common
from treadle.server.protocols.interface import GenerationRequest, Message
from treadle.server.protocols.ollama.bodies import (
    Images,
    OllamaGenerationBody,
    content_of,
    with_penalty_window,
)
from treadle.server.protocols.ollama.replies import OllamaFormatter, line, without_empty
from treadle.server.protocols.openai_chat import ChatToolCall, FunctionDefinition
from treadle.server.registry import ModelRegistry
from treadle.server.thread_pools import offload_if_large
from treadle.server.validation import BoundedList, ProtocolModel, ToolList

_NEAR = 128  # open calls that are searched for a result's, so that the work stays linear


class OllamaMessage(ProtocolModel):
    role: Annotated[str, AfterValidator(str.lower)]
    content: str = ""
    thinking: str = ""
    images: Images = Field(default_factory=list)
    tool_calls: BoundedList[ChatToolCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaTool(ProtocolModel):
    function: FunctionDefinition

    def convert(self) -> dict[str, Any]:
        f = self.function
        # Go writes null for a missing list or map, and "" for a missing type.
        schema = {k: v for k, v in (f.parameters or {}).items() if v not in (None, "")}
        return common.function_tool(f.name, f.description, schema or None)


class OllamaChatRequest(OllamaGenerationBody):
    messages: BoundedList[OllamaMessage] = Field(default_factory=list)
    tools: ToolList[OllamaTool] = Field(default_factory=list)

    def to_request(self) -> GenerationRequest:
        messages = [*_convert(_with_thoughts_joined(self.messages))]
        options = common.tool_options([tool.convert() for tool in self.tools], None, None)
        last = self.messages[-1]
        if last.role == "assistant" and not last.tool_calls:
            if not last.content:  # the place that an app has made for the reply
                messages.pop()
            elif not self.format:  # which needs a reply of its own
                options["continue_final_message"] = True
        request = self.request(options, messages=messages)
        return replace(request, for_model=partial(with_penalty_window, request))


def add_routes(app: JsonApi, models: ModelRegistry, handler: GenerationHandler) -> None:
    @app.post_json("/api/chat")
    async def ollama_chat(body: OllamaChatRequest) -> Response:
        """Ollama's chat. With no messages it loads the model, or unloads it."""
        formatter = OllamaChatFormatter(body.model)
        if not body.messages:
            return json_response(formatter.empty_response(await body.load_or_unload(models)))
        return handler.respond(await offload_if_large(body.size, body.to_request), formatter)


class OllamaChatFormatter(OllamaFormatter):
    def content(self, text: str = "", thinking: str = "", **more: Any) -> dict[str, Any]:
        optional = without_empty(thinking=thinking, **more)
        return {"message": {"role": "assistant", "content": text, **optional}}

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        [out] = results
        calls, unfinished = _calls(out)
        content = self.content(out.text + unfinished, out.reasoning or "", tool_calls=calls)
        return super().response(results) | content

    def stream_end(self, results: list[treadle.Generation]) -> str:
        """Each call is sent whole, in a line of its own: Zed reads only a line's first call."""
        calls, unfinished = _calls(results[0])
        contents = [self.content(tool_calls=[call]) for call in calls]
        contents += [self.content(unfinished)] if unfinished else []
        return "".join(line(self.part(each)) for each in contents) + super().stream_end(results)


def _with_thoughts_joined(messages: list[OllamaMessage]) -> Iterator[OllamaMessage]:
    """Continue sends a reply's thinking before it, as a message with the role `thinking`."""
    thoughts: list[str] = []
    for message in messages:
        if message.role == "thinking":
            thoughts.append(message.content)
            continue
        if thoughts and message.role == "assistant" and not message.thinking:
            message = message.model_copy(update={"thinking": "".join(thoughts)})
        thoughts = []
        yield message


def _convert(messages: Iterable[OllamaMessage]) -> Iterator[Message]:
    """Gives calls the ids that some templates need, the same ones each time for the cache's sake.

    A result without an id answers the first open call of its tool, or else the first open call.
    """
    unanswered: dict[str, str] = {}  # the tools of the last calls, by id
    for number, given in enumerate(messages):
        calls = [
            common.function_call(
                call.id or f"call_{number}_{index}", call.function.name, call.function.arguments
            )
            for index, call in enumerate(given.tool_calls)
        ]
        extras = without_empty(reasoning_content=given.thinking, tool_calls=calls)
        if calls:
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        elif given.role == "tool":
            own = (
                each for each in islice(unanswered, _NEAR) if unanswered[each] == given.tool_name
            )
            call_id = given.tool_call_id or next(own, None) or next(iter(unanswered), "")
            name = unanswered.pop(call_id, given.tool_name)
            extras |= without_empty(tool_call_id=call_id, name=name)
        yield {"role": given.role, "content": content_of(given.content, given.images), **extras}


def _calls(out: treadle.Generation) -> tuple[list[dict[str, Any]], str]:
    """A reply's calls, and as text any whose arguments were cut short."""
    calls: list[dict[str, Any]] = []
    unfinished = ""
    for call in out.tool_calls:
        name, text = call["function"]["name"], call["function"]["arguments"]
        try:
            function = {"index": len(calls), "name": name, "arguments": parse_json(text, name)}
        except ApiError:
            unfinished += f"{name}({text}"
        else:
            calls.append({"id": call["id"], "function": function})
    return calls, unfinished
