"""OpenAI's `/v1/responses` and `/v1/conversations`."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request, Response
from pydantic import Field
from pydantic_core import from_json

import treadle
from treadle.server.api import JsonApi, json_response, large_json_response
from treadle.server.api_error import ApiError, unsupported
from treadle.server.handler import GenerationHandler
from treadle.server.json_text import to_json, to_json_in_pieces
from treadle.server.protocols import common
from treadle.server.protocols.common import logprob_entries, new_id
from treadle.server.protocols.interface import (
    BlockFormatter,
    ContentBlock,
    GenerationRequest,
    Message,
    blocks_of,
)
from treadle.server.protocols.openai_items import (
    InputItem,
    ResponsesTool,
    flat_name,
    messages_of,
    offered_tools,
)
from treadle.server.protocols.parameters import (
    OPENAI_IGNORED,
    MaxTokens,
    SamplingBody,
    StopStrings,
    TopLogprobs,
    schema_format,
)
from treadle.server.stores import (
    Conversation,
    ConversationStore,
    ResponseStore,
    ResponseStoreView,
    footprint,
)
from treadle.server.thread_pools import SMALL_BYTES, offload_if_large
from treadle.server.validation import BoundedList, ProtocolModel, RequestBody, ToolList, at_most
from treadle.text.limits import MOST_MESSAGES

# By the type of an item: how the names of its events begin, and the field that grows.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
# The parameters that a response repeats.
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
}


class NamedTool(ProtocolModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedNames(ProtocolModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ToolList[NamedTool]


class ReasoningConfig(ProtocolModel):
    effort: str | None = None
    mode: Literal["standard"] | None = None


class TextConfig(ProtocolModel):
    format: dict[str, Any] | None = None
    verbosity: common.Verbosity = "medium"

    def response_format(self) -> dict[str, Any] | None:
        if self.format and self.format.get("type") == "json_schema":
            return schema_format(self.format.get("schema"))
        return self.format


class ResponsesRequest(common.ChatBody):
    ignored = (OPENAI_IGNORED - {"metadata", "store"}) | {
        "access_programs",
        "client_metadata",
        "max_tool_calls",  # of the server's own tools
        "storage_routing",
        "stream_options",
    }
    aliases: ClassVar = SamplingBody.aliases | dict.fromkeys(
        ("max_new_tokens", "n_predict"), "max_output_tokens"
    )
    unsupported: ClassVar = SamplingBody.unsupported | {
        "background": ("a response ends when its client leaves", False),
        "prompt": ("no prompt is stored",),
        "truncation": ("the server never edits a history", "disabled"),
        "context_management": ("the server never edits a history", []),
        "moderation": ("there is no moderation model",),
    }

    input: str | BoundedList[InputItem] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    stop: StopStrings | None = None
    include: BoundedList[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = Field(default_factory=dict)
    text: TextConfig = Field(default_factory=TextConfig)
    tools: ToolList[ResponsesTool] = Field(default_factory=list)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedTool | AllowedNames, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    thinking_budget: int | None = None
    previous_response_id: str | None = None
    store: bool = True

    def to_request(self, store: ResponseStoreView) -> GenerationRequest:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = self.chat_request(
            common.with_verbosity(self.instructions, self.text.verbosity),
            self._messages(store),
            max_new_tokens=self.max_output_tokens,
            stop=self.stop,
            logprobs=self.top_logprobs if wants_logprobs else None,
            response_format=self.text.response_format(),
            reasoning_effort=self.reasoning.effort,
            thinking_budget=self.thinking_budget,
            **self._tool_options(),
        )
        return replace(request, size=self.size + store.bytes_read) if store.bytes_read else request

    def _messages(self, store: ResponseStoreView) -> list[Message]:
        given, previous = self.input, self.previous_response_id
        new = (
            [{"role": "user", "content": given}]
            if isinstance(given, str)
            else messages_of(given, store)
        )
        if previous is None:
            return new
        if self.conversation is not None:
            message = "previous_response_id and conversation each give a history: send one"
            raise ApiError(message, param="previous_response_id")
        return [*store.response(previous, "previous_response_id").messages, *new]

    def _tool_options(self) -> dict[str, Any]:
        tools, choice = offered_tools(self.tools), self.tool_choice
        mode: object = choice
        if isinstance(choice, NamedTool):
            mode = common.named_choice(flat_name(choice.namespace, choice.name))
        elif isinstance(choice, AllowedNames):
            allowed = {flat_name(tool.namespace, tool.name) for tool in choice.tools}
            tools, mode = {k: v for k, v in tools.items() if k in allowed}, choice.mode
        functions = [each.tool.convert(name) for name, each in tools.items()]
        return common.tool_options(functions, mode, self.parallel_tool_calls)


class ConversationRequest(RequestBody):
    items: BoundedList[InputItem] = Field(default_factory=list)
    metadata: Annotated[dict[str, str], at_most(MOST_MESSAGES)] = Field(default_factory=dict)

    def to_conversation(self, store: ResponseStoreView) -> Conversation:
        messages = messages_of(self.items, store)
        size = footprint([self.metadata, messages])
        return Conversation(self.metadata, messages=messages, size=size)


def add_routes(
    app: JsonApi,
    handler: GenerationHandler,
    responses: ResponseStore,
    conversations: ConversationStore,
) -> None:
    @app.post_json("/v1/responses")
    async def create_response(body: ResponsesRequest) -> Response:
        """OpenAI's responses."""
        store = ResponseStoreView(responses, body.owner)
        request = await offload_if_large(body.size, body.to_request, store)
        formatter = await offload_if_large(body.size, ResponsesFormatter, body, store)
        return handler.respond(request, formatter)

    @app.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str, stream: bool = False) -> Response:
        """A stored response, as it was when it ended."""
        if stream:
            raise unsupported("stream", "a stored response comes whole")
        store = ResponseStoreView(responses, app.owner_of(request))
        stored = store.response(response_id)
        return await large_json_response(store.bytes_read, lambda: stored.response)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        ResponseStoreView(responses, app.owner_of(request)).delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.post_json("/v1/conversations")
    async def create_conversation(body: ConversationRequest) -> Response:
        """Starts a history, with any first `items`. A request joins it with `conversation`."""
        store = ResponseStoreView(responses, body.owner)
        conversation = await offload_if_large(body.size, body.to_conversation, store)
        conversations.add(conversation)
        return json_response(_conversation_object(conversation))

    @app.get("/v1/conversations/{conversation_id}")
    async def get_conversation(conversation_id: str) -> Response:
        return json_response(_conversation_object(conversations.find(conversation_id)))

    @app.delete("/v1/conversations/{conversation_id}")
    async def delete_conversation(conversation_id: str) -> Response:
        conversations.delete(conversation_id)
        deleted = {"id": conversation_id, "object": "conversation.deleted", "deleted": True}
        return json_response(deleted)


class ResponsesFormatter(BlockFormatter):
    """Makes an output item of each block, and stores the response when it ends."""

    def __init__(self, body: ResponsesRequest, store: ResponseStoreView) -> None:
        super().__init__()
        self.model = body.model or ""
        self._store, self._tools = store, offered_tools(body.tools)
        self._echoed = body.model_dump(include=_ECHOED)
        self._id, self._created = new_id(""), int(time.time())
        self._numbers = itertools.count()
        self._items: list[dict[str, Any]] = []  # the output items that are done
        self._scores: list[dict[str, Any]] = []  # of the open block
        self._scores_sent = 0
        self._has_begun = False
        self._encode: Callable[[Any], str] = to_json

    async def prepare(self, name: str, model: treadle.Model, request: GenerationRequest) -> None:
        await super().prepare(name, model, request)
        self._request = request
        if request.size > SMALL_BYTES or "logprobs" in request.options:  # so events may be large
            self._encode = to_json_in_pieces

    def estimated_bytes(self, results: list[treadle.Generation]) -> int:
        return super().estimated_bytes(results) + self._request.size

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        [out] = results
        blocks = list(blocks_of(out))
        self._scores = logprob_entries(self.tokenizer, out.text_tokens or ())
        for block in blocks:
            is_cut_short = block is blocks[-1] and out.finish_reason == "length"
            self._items.append(self._item(block, "incomplete" if is_cut_short else "completed"))
        return self._finished(out)

    def stream_start(self) -> str:
        self._has_begun = True
        return self._event("response.created", response=self._response()) + self.keep_alive()

    def stream_delta(self, index: int, delta: treadle.Delta) -> str:
        if delta.text_tokens:
            self._scores += logprob_entries(self.tokenizer, delta.text_tokens)
        return super().stream_delta(index, delta)

    def block_start(self, block: ContentBlock) -> str:
        item, index = self._item(block, "in_progress"), len(self._items)
        self._stream, self._field = _STREAMS[item["type"]]
        self._place = {"item_id": item["id"], "output_index": index}
        parts = item.get("content")
        if parts:
            item["content"], self._place["content_index"] = [], 0
        kind = f"{self._stream}.delta"
        self._opening = f"event: {kind}\ndata: {to_json({'type': kind, **self._place})[:-1]}"
        events = self._event("response.output_item.added", output_index=index, item=item)
        if parts:
            events += self._event("response.content_part.added", **self._place, part=parts[0])
        return events

    def block_delta(self, block: ContentBlock, piece: str) -> str:
        if self._field == "input":  # it is inside a JSON string, so it is sent when it is whole
            return ""
        logprobs = ',"logprobs":[]' if block.kind == "text" else ""
        if logprobs and self._scores:
            unsent, self._scores_sent = self._scores[self._scores_sent :], len(self._scores)
            logprobs = f',"logprobs":{to_json(unsent)}'
        number = next(self._numbers)
        return (
            f'{self._opening},"sequence_number":{number},"delta":{to_json(piece)}{logprobs}}}\n\n'
        )

    def block_end(self, block: ContentBlock, is_cut_short: bool) -> str:
        item = self._item(block, "incomplete" if is_cut_short else "completed")
        whole = item.get("content", [item])[0]
        events = ""
        if self._field == "input":
            events = self._event(f"{self._stream}.delta", **self._place, delta=item["input"])
        done = {name: whole[name] for name in (self._field, "logprobs", "name") if name in whole}
        events += self._event(f"{self._stream}.done", **self._place, **done)
        if "content" in item:
            events += self._event("response.content_part.done", **self._place, part=whole)
        events += self._event("response.output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        if block.kind == "text":
            self._scores, self._scores_sent = [], 0
        return events

    def stream_end(self, results: list[treadle.Generation]) -> str:
        response = self._finished(results[0])
        return self._event(f"response.{response['status']}", response=response)

    def keep_alive(self) -> str:
        """Sends an event, since Codex takes no comment for a sign of life."""
        if not self._has_begun:
            return super().keep_alive()
        return self._event("response.in_progress", response=self._response())

    def stream_error(self, error: ApiError) -> str:
        problem = {"code": error.code or "server_error", "message": str(error)}
        failed = self._response() | {"status": "failed", "error": problem}
        return self._event("response.failed", response=failed)

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return f"event: {kind}\ndata: {self._encode(data)}\n\n"

    def _item(self, block: ContentBlock, status: str) -> dict[str, Any]:
        def item(prefix: str, kind: str, **fields: Any) -> dict[str, Any]:
            item_id = f"{prefix}_{self._id}{len(self._items)}"
            return {"id": item_id, "type": kind, "status": status, **fields}

        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return item("rs", "reasoning", summary=[], content=[thought])
        if block.kind == "text":
            logprobs = self._scores if block.pieces else []
            part = {
                "type": "output_text",
                "text": block.text,
                "annotations": [],
                "logprobs": logprobs,
            }
            return item("msg", "message", role="assistant", content=[part])
        call, known = {"call_id": block.call_id, "name": block.name}, self._tools.get(block.name)
        if known and known.namespace:
            call |= {"name": known.tool.name, "namespace": known.namespace}
        if known and known.tool.type == "custom":
            return item("ctc", "custom_tool_call", **call, input=_custom_input(block.text))
        return item("fc", "function_call", **call, arguments=block.text)

    def _response(self) -> dict[str, Any]:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            **self._echoed,
        }

    def _finished(self, out: treadle.Generation) -> dict[str, Any]:
        is_cut_short = out.finish_reason == "length"
        response = self._response() | {
            "status": "incomplete" if is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "usage": {
                "input_tokens": out.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": out.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(out.token_ids),
                "output_tokens_details": {"reasoning_tokens": out.reasoning_tokens},
                "total_tokens": out.prompt_tokens + len(out.token_ids),
            },
        }
        if response["store"]:
            response["store"] = self._store.keep(response, self._request.with_reply(out))
        return response


def _custom_input(arguments: str) -> str:
    """The text inside a call's arguments, which may have been cut short."""
    try:
        text = from_json(arguments, allow_partial="trailing-strings").get("input", "")
    except (ValueError, AttributeError):
        return arguments
    return text if isinstance(text, str) else arguments


def _conversation_object(conversation: Conversation) -> dict[str, Any]:
    return {
        "id": conversation.id,
        "object": "conversation",
        "created_at": conversation.created,
        "metadata": conversation.metadata,
    }
