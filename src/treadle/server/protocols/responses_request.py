"""The body of `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from treadle.server.asks import Ask, Message
from treadle.server.bodies import Many, Part, Tools
from treadle.server.errors import ApiError
from treadle.server.protocols import common
from treadle.server.protocols.common import Reference, Stops, TopLogprobs
from treadle.server.protocols.peers import schema_format
from treadle.server.protocols.responses_items import Item, messages_of
from treadle.server.protocols.responses_tools import Tool, flat_name, offered
from treadle.server.response_store import Shelf


class NamedTool(Part):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedNames(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools[NamedTool]


class Reasoning(Part):
    effort: str | None = None
    mode: Literal["standard"] | None = None


class TextConfig(Part):
    format: dict[str, Any] | None = None
    verbosity: common.Verbosity = "medium"

    def response_format(self) -> dict[str, Any] | None:
        if self.format and self.format.get("type") == "json_schema":
            return schema_format(self.format.get("schema"))
        return self.format


class ResponsesBody(common.Sampled):
    notes = (common.OPENAI_NOTES - {"metadata", "store"}) | {
        "access_programs",
        "client_metadata",
        "max_tool_calls",  # of the server's own tools
        "storage_routing",
        "stream_options",
    }
    aliases: ClassVar = common.Sampled.aliases | dict.fromkeys(
        ("max_new_tokens", "n_predict"), "max_output_tokens"
    )
    refused: ClassVar = common.Sampled.refused | {
        "background": ("a response ends when its client leaves", False),
        "prompt": ("no prompt is stored",),
        "truncation": ("the server never edits a history", "disabled"),
        "context_management": ("the server never edits a history", []),
        "moderation": ("there is no moderation model",),
    }

    input: str | Many[Item] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: common.MaxTokens | None = None
    stop: Stops | None = None
    stream: bool = False
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = Field(default_factory=dict)
    text: TextConfig = Field(default_factory=TextConfig)
    tools: Tools[Tool] = Field(default_factory=list)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedTool | AllowedNames, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Field(default_factory=Reasoning)
    thinking_budget: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    conversation: str | Reference | None = None
    previous_response_id: str | None = None
    store: bool = True

    def ask(self, shelf: Shelf) -> Ask:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        messages = self._messages(shelf)
        return Ask(
            model=self.model,
            size=self.size + shelf.taken,
            instructions=common.with_verbosity(self.instructions, self.text.verbosity),
            messages=messages,
            conversation=common.conversation_id(self.conversation),
            stream=self.stream,
            options=self.options(
                max_new_tokens=self.max_output_tokens,
                stop=self.stop,
                logprobs=self.top_logprobs if wants_logprobs else None,
                response_format=self.text.response_format(),
                reasoning_effort=self.reasoning.effort,
                thinking_budget=self.thinking_budget,
                chat_template_kwargs=self.chat_template_kwargs,
                **self._tool_options(),
            ),
        )

    def _messages(self, shelf: Shelf) -> list[Message]:
        given, previous = self.input, self.previous_response_id
        new = (
            [{"role": "user", "content": given}]
            if isinstance(given, str)
            else messages_of(given, shelf)
        )
        if previous is None:
            return new
        if self.conversation is not None:
            message = "previous_response_id and conversation each give a history: send one"
            raise ApiError(message, param="previous_response_id")
        return [*shelf.response(previous, "previous_response_id").messages, *new]

    def _tool_options(self) -> dict[str, Any]:
        tools, choice = offered(self.tools), self.tool_choice
        mode: object = choice
        if isinstance(choice, NamedTool):
            mode = common.named_choice(flat_name(choice.namespace, choice.name))
        elif isinstance(choice, AllowedNames):
            allowed = {flat_name(tool.namespace, tool.name) for tool in choice.tools}
            tools, mode = {k: v for k, v in tools.items() if k in allowed}, choice.mode
        rebuilt = [each.tool.rebuilt(name) for name, each in tools.items()]
        return common.tool_options(rebuilt, mode, self.parallel_tool_calls)
