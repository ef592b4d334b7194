"""The body of `/v1/messages`."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from treadle.server.asks import Ask, Message
from treadle.server.bodies import Many, Part, Tools
from treadle.server.errors import ApiError, unsupported
from treadle.server.protocols import common
from treadle.server.protocols.common import Reference, Stops, Thinking
from treadle.server.protocols.peers import schema_format

# Claude Code opens its system prompt with this and a hash, which would defeat the prefix cache.
# Its fields end in semicolons, and instructions may follow on the same line.
_BILLING_NOTE = re.compile(
    r"\Ax-anthropic-billing-header:(?:[ \t]*+[\w.-]++=[^;\s]*+(?:;|(?=\s|\Z)))*+\s*+"
)


class TextBlock(Part):
    type: Literal["text"]
    text: str

    def rebuilt(self) -> dict[str, Any]:
        return common.text_part(self.text)


class ImageSource(Part):
    type: str
    data: str = ""
    url: str = ""


class ImageBlock(Part):
    type: Literal["image"]
    source: ImageSource

    def rebuilt(self) -> dict[str, Any]:
        source = self.source
        url = f"data:;base64,{source.data}" if source.type == "base64" else source.url
        return common.image_part(url)


class TextSource(Part):
    type: Literal["text"]
    data: str


class DocumentBlock(Part):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None

    def rebuilt(self) -> dict[str, Any]:
        lines = filter(None, [self.title, self.context, self.source.data])
        return common.text_part("".join(f"{line}\n" for line in lines))


class ToolReference(Part):
    type: Literal["tool_reference"]
    tool_name: str

    def rebuilt(self) -> dict[str, Any]:
        return common.text_part(f"{self.tool_name}\n")


Shown = TextBlock | ImageBlock | DocumentBlock | ToolReference


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[Shown, Field(discriminator="type")]] = ""
    is_error: bool = False

    def message(self) -> Message:
        given = self.content
        parts = (
            [common.text_part(given)] if isinstance(given, str) else [b.rebuilt() for b in given]
        )
        lead = [common.text_part("Error: ")] if self.is_error else []
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": lead + parts}


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


AnyBlock = Annotated[
    Shown | ToolResultBlock | ToolUseBlock | ThinkingBlock, Field(discriminator="type")
]


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Many[AnyBlock]

    def rebuilt(self) -> list[Message]:
        """Each tool's result is a message of its own."""
        blocks = self.content
        if isinstance(blocks, str):
            return [{"role": self.role, "content": blocks}]
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        parts = [block.rebuilt() for block in blocks if isinstance(block, Shown)]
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


class AnthropicTool(Part):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Many[dict[str, Any]] = Field(default_factory=list)
    strict: bool | None = None

    def rebuilt(self) -> dict[str, Any]:
        examples = [f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or self.description
        return common.function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def mode(self) -> object:
        modes = {"any": "required", "tool": common.named_choice(self.name)}
        return modes.get(self.type, self.type)


class OutputFormat(Part):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: None = None  # to drop it would change the reply


class ContextEdit(Part):
    type: str
    keep: Any = None


class ContextManagement(Part):
    edits: Many[ContextEdit] = Field(default_factory=list)


class MessagesBody(common.Sampled):
    notes = common.Sampled.notes | frozenset(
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
    refused: ClassVar = common.Sampled.refused | {
        "container": ("the server runs no code",),
        "resumption": ("no reply is stored", {"type": "disabled"}),
        "mcp_servers": ("the server calls no other", []),
    }

    messages: Annotated[Many[Turn], Field(min_length=1)]
    system: str | Many[TextBlock] = ""
    max_tokens: common.MaxTokens | None = None
    stop_sequences: Stops | None = None
    stream: bool = False
    tools: Tools[AnthropicTool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    chat_template_kwargs: dict[str, Any] | None = None
    conversation: str | Reference | None = None

    def ask(self) -> Ask:
        for edit in self.context_management.edits:
            if edit.keep not in ("all", {"type": "all"}):
                raise unsupported("context_management", "the server never edits a history")
        messages = [message for turn in self.messages for message in turn.rebuilt()]
        is_prefilled = messages[-1]["role"] == "assistant"
        tools = [tool.rebuilt() for tool in self.tools]
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        return Ask(
            model=self.model,
            size=self.size,
            instructions=self._instructions(),
            messages=messages,
            conversation=common.conversation_id(self.conversation),
            stream=self.stream,
            options=self.options(
                max_new_tokens=self.max_tokens,
                stop=self.stop_sequences,
                response_format=shape and schema_format(shape.json_schema),
                chat_template_kwargs=self.chat_template_kwargs,
                continue_final_message=is_prefilled or None,
                **self.thinking.options(self.output_config.effort),
                **common.tool_options(tools, choice.mode(), not choice.disable_parallel_tool_use),
            ),
        )

    def _instructions(self) -> str:
        texts = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        return "\n\n".join(filter(None, (_BILLING_NOTE.sub("", text) for text in texts)))
