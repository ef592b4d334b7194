"""The body of `/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from treadle.server.asks import Ask, Message
from treadle.server.bodies import Many, Part, Tools
from treadle.server.errors import ApiError
from treadle.server.protocols import common
from treadle.server.protocols.common import Reference, Samples, Stops, TopLogprobs


class TextPart(Part):
    type: Literal["text"]
    text: str

    def rebuilt(self) -> dict[str, Any]:
        return common.text_part(self.text)


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str

    def rebuilt(self) -> dict[str, Any]:
        return common.text_part(self.refusal)


class ImageUrl(Part):
    url: str


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    def rebuilt(self) -> dict[str, Any]:
        url = self.image_url
        return common.image_part(url if isinstance(url, str) else url.url)


class CalledFunction(Part):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


ContentPart = Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[ContentPart] | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str = ""
    function_call: None = None  # to drop either of these would change the prompt
    audio: None = None

    def rebuilt(self) -> Message:
        content = self.content
        if content is None and self.role != "assistant":
            raise ApiError(f"a {self.role} message has no content", param="messages")
        parts = [part.rebuilt() for part in content] if isinstance(content, list) else content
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


class Function(Part):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Part):
    type: Literal["function"]
    function: Function

    def rebuilt(self) -> dict[str, Any]:
        f = self.function
        return common.function_tool(f.name, f.description, f.parameters, f.strict)


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: Tools[ChatTool]


class AllowedChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatReasoning(Part):
    """As routers spell it."""

    effort: str | None = None
    max_tokens: int | None = None
    enabled: bool = True


class ChatBody(common.Sampled):
    notes = common.OPENAI_NOTES | {"include", "reasoningSummary"}
    aliases: ClassVar = common.Sampled.aliases | {
        "textVerbosity": "verbosity",
        "n_cmpl": "n",
        "reasoning_budget_tokens": "thinking_budget",
        "thinking_budget_tokens": "thinking_budget",
        "thinking_token_budget": "thinking_budget",
    }
    refused: ClassVar = common.Sampled.refused | {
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

    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    max_tokens: common.MaxTokens | None = None
    max_completion_tokens: common.MaxTokens | None = None
    n: Samples = 1
    stop: Stops | None = None
    stream: bool = False
    stream_options: common.StreamOptions | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: dict[str, Any] | None = None
    tools: Tools[ChatTool] = Field(default_factory=list)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ChatTool | AllowedChoice, Field(discriminator="type")]
        | None
    ) = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ChatReasoning = Field(default_factory=ChatReasoning)
    verbosity: common.Verbosity = "medium"
    thinking: common.Thinking | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    documents: Many[dict[str, Any]] | None = None
    n_probs: TopLogprobs = 0
    conversation: str | Reference | None = None

    def ask(self) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return Ask(
            model=self.model,
            size=self.size,
            instructions=common.with_verbosity(None, self.verbosity),
            messages=[message.rebuilt() for message in self.messages],
            conversation=common.conversation_id(self.conversation),
            stream=self.stream,
            options=self.options(
                max_new_tokens=self.max_completion_tokens or self.max_tokens,
                n=self.n,
                stop=self.stop,
                logprobs=self.n_probs or (self.top_logprobs if self.logprobs else None),
                response_format=self.response_format,
                chat_template_kwargs=self._template_arguments() or None,
                continue_final_message=self.continue_final_message,
                **self._thinking_options(),
                **self._tool_options(),
            ),
        )

    def _template_arguments(self) -> dict[str, Any]:
        """vLLM has parameters for two of them."""
        arguments: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if not self.add_generation_prompt:
            arguments["add_generation_prompt"] = False
        return arguments | (self.chat_template_kwargs or {})

    def _thinking_options(self) -> dict[str, Any]:
        """Clients spell these in three ways."""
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
        rebuilt = [tool.rebuilt() for tool in tools]
        return common.tool_options(rebuilt, mode, self.parallel_tool_calls)
