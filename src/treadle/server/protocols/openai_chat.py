"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field

import treadle
from treadle.server.api import JsonApi
from treadle.server.api_error import ApiError
from treadle.server.handler import GenerationHandler
from treadle.server.json_text import to_json
from treadle.server.protocols import common
from treadle.server.protocols.common import RefusalPart, TextPart, ThinkingConfig, logprob_entries
from treadle.server.protocols.interface import GenerationRequest, Message, assistant_message
from treadle.server.protocols.openai_completions import ChoiceFormatter, StreamOptions
from treadle.server.protocols.parameters import (
    OPENAI_IGNORED,
    MaxTokens,
    SampleCount,
    SamplingBody,
    StopStrings,
    TopLogprobs,
)
from treadle.server.thread_pools import offload_if_large
from treadle.server.validation import BoundedList, ProtocolModel, ToolList


class ImageUrl(ProtocolModel):
    url: str


class ImagePart(ProtocolModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    def convert(self) -> dict[str, Any]:
        url = self.image_url
        return common.image_part(url if isinstance(url, str) else url.url)


class CalledFunction(ProtocolModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ChatToolCall(ProtocolModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


ContentPart = Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]


class ChatMessage(ProtocolModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | BoundedList[ContentPart] | None = None
    name: str | None = None
    tool_calls: BoundedList[ChatToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str = ""
    function_call: None = None  # to drop either of these would change the prompt
    audio: None = None

    def convert(self) -> Message:
        content = self.content
        if content is None and self.role != "assistant":
            raise ApiError(f"a {self.role} message has no content", param="messages")
        parts = [part.convert() for part in content] if isinstance(content, list) else content
        extras = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [
                common.function_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ],
        }
        given = {name: value for name, value in extras.items() if value}
        return {"role": self.role, "content": parts or self.refusal, **given}


class FunctionDefinition(ProtocolModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(ProtocolModel):
    type: Literal["function"]
    function: FunctionDefinition

    def convert(self) -> dict[str, Any]:
        f = self.function
        return common.function_tool(f.name, f.description, f.parameters, f.strict)


class AllowedTools(ProtocolModel):
    mode: Literal["auto", "required"]
    tools: ToolList[ChatTool]


class AllowedChoice(ProtocolModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatReasoning(ProtocolModel):
    """The `reasoning` parameter of routers such as OpenRouter."""

    effort: str | None = None
    max_tokens: int | None = None
    enabled: bool = True


class ChatCompletionRequest(common.ChatBody):
    ignored = OPENAI_IGNORED | {"include", "reasoningSummary"}
    aliases: ClassVar = SamplingBody.aliases | {
        "textVerbosity": "verbosity",
        "n_cmpl": "n",
        "reasoning_budget_tokens": "thinking_budget",
        "thinking_budget_tokens": "thinking_budget",
        "thinking_token_budget": "thinking_budget",
    }
    unsupported: ClassVar = SamplingBody.unsupported | {
        "add_special_tokens": ("the chat template writes them", False),
        "chat_template": ("the server's is set with --chat-template",),
        "echo": ("a reply never repeats a message", False),
        "reasoning_format": ("reasoning is always sent in its own field", "auto", "deepseek"),
        "audio": ("replies are text",),
        "modalities": ("replies are text", ["text"]),
        "functions": ("use tools", []),
        "function_call": ("use tool_choice", "none"),
        "moderation": ("there is no moderation model",),
        "web_search_options": ("the server searches nothing",),
        "include_reasoning": ("reasoning is always sent, in its own field", True),
        "best_of": ("use n", 1),
    }

    messages: Annotated[BoundedList[ChatMessage], Field(min_length=1)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    n: SampleCount = 1
    stop: StopStrings | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: dict[str, Any] | None = None
    tools: ToolList[ChatTool] = Field(default_factory=list)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ChatTool | AllowedChoice, Field(discriminator="type")]
        | None
    ) = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ChatReasoning = Field(default_factory=ChatReasoning)
    verbosity: common.Verbosity = "medium"
    thinking: ThinkingConfig | None = None
    thinking_budget: int | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    documents: BoundedList[dict[str, Any]] | None = None
    n_probs: TopLogprobs = 0

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self.chat_request(
            common.with_verbosity(None, self.verbosity),
            [message.convert() for message in self.messages],
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            n=self.n,
            stop=self.stop,
            logprobs=self.n_probs or (self.top_logprobs if self.logprobs else None),
            response_format=self.response_format,
            chat_template_kwargs=self._template_arguments() or None,
            continue_final_message=self.continue_final_message,
            **self._thinking_options(),
            **self._tool_options(),
        )

    def _template_arguments(self) -> dict[str, Any]:
        """The template's variables, two of which vLLM takes as parameters of their own."""
        arguments: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if not self.add_generation_prompt:
            arguments["add_generation_prompt"] = False
        return arguments | (self.chat_template_kwargs or {})

    def _thinking_options(self) -> dict[str, Any]:
        """Reads the effort and the budget, which clients spell in three ways."""
        routed = self.reasoning
        effort = self.reasoning_effort or (routed.effort if routed.enabled else "none")
        if self.thinking:
            return self.thinking.options(effort)
        budget = routed.max_tokens if self.thinking_budget is None else self.thinking_budget
        return {"reasoning_effort": effort, "thinking_budget": budget}

    def _tool_options(self) -> dict[str, Any]:
        tools, choice = self.tools, self.tool_choice
        mode: object = choice
        if isinstance(choice, ChatTool):
            mode = common.named_choice(choice.function.name)
        elif isinstance(choice, AllowedChoice):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            tools = [tool for tool in tools if tool.function.name in allowed]
            mode = choice.allowed_tools.mode
        functions = [tool.convert() for tool in tools]
        return common.tool_options(functions, mode, self.parallel_tool_calls)


def add_routes(app: JsonApi, handler: GenerationHandler) -> None:
    @app.post_json("/v1/chat/completions")
    async def create_chat_completion(body: ChatCompletionRequest) -> Response:
        """OpenAI's chat completions."""
        request = await offload_if_large(body.size, body.to_request)
        return handler.respond(request, ChatFormatter(body.stream_options))


class ChatFormatter(ChoiceFormatter):
    id_prefix, response_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return self.envelope([self._choice(out) for out in results], results)

    def stream_start(self) -> str:
        role = '"delta":{"role":"assistant","content":""}'
        return "".join(self.chunk(index, role, None, None) for index in range(self.samples))

    def stream_delta(self, index: int, delta: treadle.Delta) -> str:
        fields = [f'"content":{to_json(delta.text)}'] if delta.text else []
        if delta.reasoning:
            fields.append(f'"reasoning_content":{to_json(delta.reasoning)}')
        if delta.tool_calls:
            calls = [_call_delta(call) for call in delta.tool_calls]
            fields.append(f'"tool_calls":{to_json(calls)}')
        events = ""
        is_scored = delta.text_tokens and any(token.data for token in delta.text_tokens)
        if fields or is_scored:
            logprobs = self._logprobs(delta.text_tokens) if is_scored else None
            events = self.chunk(index, f'"delta":{{{",".join(fields)}}}', logprobs, None)
        if delta.result:
            events += self.chunk(index, '"delta":{}', None, delta.result.finish_reason)
        return events

    def _choice(self, out: treadle.Generation) -> dict[str, Any]:
        content = None if out.tool_calls and not out.text else out.text
        return {
            "message": assistant_message(out) | {"content": content, "refusal": None},
            "logprobs": None if out.logprobs is None else self._logprobs(out.text_tokens or ()),
            "finish_reason": out.finish_reason,
        }

    def _logprobs(self, tokens: Sequence[treadle.TextToken]) -> dict[str, Any]:
        return {"content": logprob_entries(self.tokenizer, tokens), "refusal": None}


def _call_delta(call: treadle.ToolCallDelta) -> dict[str, Any]:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
