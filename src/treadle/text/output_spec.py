"""What one reply may contain and what it must, which its parser and its grammar both follow."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from treadle.text.grammar.response_format import ResponseFormat
from treadle.text.thinking import ThinkingTags
from treadle.text.tool_formats.base import ToolFormat
from treadle.text.tool_formats.harmony import HarmonyFormat
from treadle.text.tools import Tool


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """What a reply may contain and what it must: thinking, tool calls, a response format."""

    thinking: ThinkingTags | None = None  # if it can begin by thinking
    is_thinking: bool = False  # the prompt has opened the thinking part
    later_thinking: ThinkingTags | None = None  # if it can think in the middle of its answer
    lead: str = ""  # whitespace that the template writes before a reply, and so the model too
    tool_format: ToolFormat | None = None  # if it can call tools
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    parallel: bool = True
    response_format: ResponseFormat | None = None

    @property
    def key(self) -> Hashable:
        """A cache key that is equal for specs with the same grammar."""
        schemas = [tool.digest for tool in self.tools.values()]
        wanted = self.response_format.digest if self.response_format else None
        calls = self.tool_format, self.must_call, self.parallel, b"".join(schemas)
        return self.thinking, self.is_thinking, self.lead, wanted, calls

    @property
    def has_channels(self) -> bool:
        """Whether the reply is a series of Harmony's messages."""
        is_by_thinking = self.thinking is not None and self.thinking.has_channels
        return is_by_thinking or isinstance(self.tool_format, HarmonyFormat)

    @property
    def is_plain(self) -> bool:
        """Whether the reply is free text, all of which is the answer."""
        parts = self.thinking, self.later_thinking, self.tool_format, self.response_format
        return not (self.lead or any(parts))

    @property
    def markers(self) -> set[str]:
        """The control tokens that its parser must see."""
        tags = self.thinking or self.later_thinking
        calls = self.tool_format.markers if self.tool_format else ()
        return {*calls, *(tags.markers if tags else ())}

    @cached_property
    def needs_grammar(self) -> bool:
        """Whether sampling must be constrained, and parsing alone is not enough."""
        return bool(
            self.response_format or self.must_call or any(t.strict for t in self.tools.values())
        )
