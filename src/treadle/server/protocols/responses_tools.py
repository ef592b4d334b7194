"""The tools of `/v1/responses`. A model knows only functions, so each is shown as one."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from treadle.server.bodies import Many, Part, Tools
from treadle.server.errors import unsupported
from treadle.server.protocols import common

_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class FunctionTool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def rebuilt(self, name: str) -> dict[str, Any]:
        return common.function_tool(name, self.description, self.parameters, self.strict)


class CustomFormat(Part):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Part):
    """It takes free text."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomFormat = Field(default_factory=CustomFormat)

    def rebuilt(self, name: str) -> dict[str, Any]:
        description, form = self.description, self.format
        if form.definition:
            description += f"\n\nThe input follows this {form.syntax} grammar:\n{form.definition}"
        return common.function_tool(name, description, _ONE_TEXT)


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Tools[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(Part):
    """Codex offers these beside its own in every request. The model is not told of them."""

    type: Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


Tool = Annotated[FunctionTool | CustomTool | Namespace | HostedTool, Field(discriminator="type")]


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def offered(tools: Sequence[Tool]) -> dict[str, Offered]:
    """By the names that the model sees."""
    found: Many[Offered] = []
    for tool in tools:
        if isinstance(tool, Namespace):
            found += [Offered(inner, tool.name) for inner in tool.tools]
        elif not isinstance(tool, HostedTool):
            found.append(Offered(tool))
    if tools and not found:
        raise unsupported("tools", f"the server runs no tool of its own, such as {tools[0].type}")
    return {flat_name(each.namespace, each.tool.name): each for each in found}
