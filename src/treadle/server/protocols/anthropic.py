"""Anthropic's `/v1/messages`, and its token counting."""

import json
import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field

import treadle
from treadle.server.api import JsonApi
from treadle.server.api_error import ApiError, unsupported
from treadle.server.handler import GenerationHandler
from treadle.server.json_text import parse_json, to_json
from treadle.server.protocols import common
from treadle.server.protocols.common import TextPart, ThinkingConfig, new_id
from treadle.server.protocols.interface import (
    BlockFormatter,
    ContentBlock,
    GenerationRequest,
    Message,
    ResponseFormatter,
    blocks_of,
)
from treadle.server.protocols.parameters import MaxTokens, SamplingBody, StopStrings, schema_format
from treadle.server.thread_pools import offload, offload_if_large
from treadle.server.validation import BoundedList, ProtocolModel, ToolList

_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none
_DELTAS = {
    "reasoning": '"thinking_delta","thinking"',
    "text": '"text_delta","text"',
    "call": '"input_json_delta","partial_json"',
}
# Claude Code opens its system prompt with this and a hash, which would defeat the prefix cache.
# Its fields end in semicolons, and instructions may follow on the same line.
_BILLING_NOTE = re.compile(
    r"\Ax-anthropic-billing-header:(?:[ \t]*+[\w.-]++=[^;\s]*+(?:;|(?=\s|\Z)))*+\s*+"
)


class ImageSource(ProtocolModel):
    type: str
    data: str = ""
    url: str = ""


class ImageBlock(ProtocolModel):
    type: Literal["image"]
    source: ImageSource

    def convert(self) -> dict[str, Any]:
        source = self.source
        url = f"data:;base64,{source.data}" if source.type == "base64" else source.url
        return common.image_part(url)


class TextSource(ProtocolModel):
    type: Literal["text"]
    data: str


class DocumentBlock(ProtocolModel):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None

    def convert(self) -> dict[str, Any]:
        lines = filter(None, [self.title, self.context, self.source.data])
        return common.text_part("".join(f"{line}\n" for line in lines))


class ToolReference(ProtocolModel):
    type: Literal["tool_reference"]
    tool_name: str

    def convert(self) -> dict[str, Any]:
        return common.text_part(f"{self.tool_name}\n")


PromptBlock = TextPart | ImageBlock | DocumentBlock | ToolReference


class ToolResultBlock(ProtocolModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | BoundedList[Annotated[PromptBlock, Field(discriminator="type")]] = ""
    is_error: bool = False

    def message(self) -> Message:
        given = self.content
        parts = (
            [common.text_part(given)] if isinstance(given, str) else [b.convert() for b in given]
        )
        lead = [common.text_part("Error: ")] if self.is_error else []
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": lead + parts}


class ToolUseBlock(ProtocolModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ThinkingBlock(ProtocolModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


AnyBlock = Annotated[
    PromptBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock, Field(discriminator="type")
]


class AnthropicMessage(ProtocolModel):
    role: Literal["user", "assistant", "system"]
    content: str | BoundedList[AnyBlock]

    def convert(self) -> list[Message]:
        """Each tool's result is a message of its own."""
        blocks = self.content
        if isinstance(blocks, str):
            return [{"role": self.role, "content": blocks}]
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        parts = [block.convert() for block in blocks if isinstance(block, PromptBlock)]
        extras = {
            "reasoning_content": "".join(
                b.thinking for b in blocks if isinstance(b, ThinkingBlock)
            ),
            "tool_calls": [
                common.function_call(block.id, block.name, block.input)
                for block in blocks
                if isinstance(block, ToolUseBlock)
            ],
        }
        given = {name: value for name, value in extras.items() if value}
        if given and self.role != "assistant":
            raise ApiError("only an assistant's message can hold tool_use or thinking blocks")
        if results and not parts:
            return results
        return [*results, {"role": self.role, "content": parts, **given}]


class AnthropicTool(ProtocolModel):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: BoundedList[dict[str, Any]] = Field(default_factory=list)
    strict: bool | None = None

    def convert(self) -> dict[str, Any]:
        examples = [f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or self.description
        return common.function_tool(self.name, description, self.input_schema, self.strict)


class AnthropicToolChoice(ProtocolModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def mode(self) -> object:
        modes = {"any": "required", "tool": common.named_choice(self.name)}
        return modes.get(self.type, self.type)


class OutputFormat(ProtocolModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(ProtocolModel):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: None = None  # to drop it would change the reply


class ContextEdit(ProtocolModel):
    type: str
    keep: Any = None


class ContextManagement(ProtocolModel):
    edits: BoundedList[ContextEdit] = Field(default_factory=list)


class MessagesRequest(common.ChatBody):
    ignored = SamplingBody.ignored | frozenset(
        {
            "billing_policy",
            "cache_control",
            "diagnostics",
            "fallback_credit_token",
            "fallbacks",  # for a refusal, which no reply of ours is
            "inference_geo",
            "metadata",
            "service_tier",
            "speed",
        }
    )
    unsupported: ClassVar = SamplingBody.unsupported | {
        "container": ("the server runs no code",),
        "resumption": ("no reply is stored", {"type": "disabled"}),
        "mcp_servers": ("the server calls no other", []),
    }

    messages: Annotated[BoundedList[AnthropicMessage], Field(min_length=1)]
    system: str | BoundedList[TextPart] = ""
    max_tokens: MaxTokens | None = None
    stop_sequences: StopStrings | None = None
    tools: ToolList[AnthropicTool] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    context_management: ContextManagement = Field(default_factory=ContextManagement)

    def to_request(self) -> GenerationRequest:
        for edit in self.context_management.edits:
            if edit.keep not in ("all", {"type": "all"}):
                raise unsupported("context_management", "the server never edits a history")
        messages = [message for turn in self.messages for message in turn.convert()]
        is_prefilled = messages[-1]["role"] == "assistant"
        tools = [tool.convert() for tool in self.tools]
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        return self.chat_request(
            self._instructions(),
            messages,
            max_new_tokens=self.max_tokens,
            stop=self.stop_sequences,
            response_format=shape and schema_format(shape.json_schema),
            continue_final_message=is_prefilled or None,
            **self.thinking.options(self.output_config.effort),
            **common.tool_options(tools, choice.mode(), not choice.disable_parallel_tool_use),
        )

    def _instructions(self) -> str:
        texts = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        return "\n\n".join(filter(None, (_BILLING_NOTE.sub("", text) for text in texts)))


def add_routes(app: JsonApi, handler: GenerationHandler) -> None:
    @app.post_json("/v1/messages")
    async def create_message(body: MessagesRequest) -> Response:
        """Anthropic's messages."""
        request = await offload_if_large(body.size, body.to_request)
        return handler.respond(request, MessageFormatter())

    @app.post_json("/v1/messages/count_tokens")
    async def count_message_tokens(body: MessagesRequest) -> Response:
        """The length of the prompt that the same message would have."""
        request = await offload_if_large(body.size, body.to_request)
        return handler.respond(
            replace(request, stream=False, generates=False), _TokenCountFormatter()
        )


async def _count_tokens(model: treadle.Model, request: GenerationRequest) -> int:
    return await offload(
        request.size, lambda: model.count_tokens(request.engine_prompts()[0], **request.options)
    )


class _TokenCountFormatter(ResponseFormatter):
    async def prepare(self, name: str, model: treadle.Model, request: GenerationRequest) -> None:
        self._count = await _count_tokens(model, request)

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return {"input_tokens": self._count}


class MessageFormatter(BlockFormatter):
    async def prepare(self, name: str, model: treadle.Model, request: GenerationRequest) -> None:
        await super().prepare(name, model, request)
        self._prompt_tokens = await _count_tokens(model, request) if request.stream else 0

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        [out] = results
        return self._message([_content(block) for block in blocks_of(out)], _stop(out), _usage(out))

    def stream_start(self) -> str:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        stop = {"stop_reason": None, "stop_sequence": None}
        return _event("message_start", message=self._message([], stop, usage))

    def block_start(self, block: ContentBlock) -> str:
        index = len(self.blocks) - 1
        self._opening = (
            'event: content_block_delta\ndata: {"type":"content_block_delta",'
            f'"index":{index},"delta":{{"type":{_DELTAS[block.kind]}:'
        )
        return _event("content_block_start", index=index, content_block=_content(block))

    def block_delta(self, block: ContentBlock, piece: str) -> str:
        return f"{self._opening}{to_json(piece)}}}}}\n\n"

    def block_end(self, block: ContentBlock, is_cut_short: bool) -> str:
        index, events = len(self.blocks) - 1, ""
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            events = _event("content_block_delta", index=index, delta=delta)
        return events + _event("content_block_stop", index=index)

    def stream_end(self, results: list[treadle.Generation]) -> str:
        [out] = results
        last = _event("message_delta", delta=_stop(out), usage=_usage(out))
        return last + _event("message_stop")

    def keep_alive(self) -> str:
        return _event("ping")

    def stream_error(self, error: ApiError) -> str:
        return _event("error", error=error.for_anthropic()["error"])

    def _message(
        self, content: list[dict[str, Any]], stop: dict[str, Any], usage: dict[str, Any]
    ) -> dict[str, Any]:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **stop, "usage": usage}


def _content(block: ContentBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = parse_json(block.text, "a call")
    except ApiError:  # it has only begun, or was cut short
        arguments = {}
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _stop(out: treadle.Generation) -> dict[str, Any]:
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(out.finish_reason)
    if not reason and out.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": out.stop_string}
    return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _usage(out: treadle.Generation) -> dict[str, Any]:
    """Anthropic does not count the cached tokens among the input tokens."""
    return {
        "input_tokens": out.prompt_tokens - out.cached_tokens,
        "cache_read_input_tokens": out.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(out.token_ids),
    }


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"
