"""What every format of tool calls provides."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from treadle.text.grammar.rules import quoted

if TYPE_CHECKING:  # a plain chat imports neither the parser nor llguidance
    from treadle.text.grammar.builder import GrammarBuilder
    from treadle.text.reader import Reading
    from treadle.text.tool_parser import ToolCallParser
    from treadle.text.tools import Tool

ID_LENGTH = 9  # letters and digits in a call's id: Mistral's templates take no other ids

Function = dict[str, Any]  # a call's `name`, and its `arguments` as a dict


class ToolFormat(ABC):
    """One way to write tool calls. Methods named `*_rule` return llguidance's Lark."""

    name: str
    markers: tuple[str, ...]  # which a vocabulary may have as control tokens; the opener is first
    needs_opener = True  # or else a reply may begin with a call that has no marker
    separators: tuple[str, ...] = ()  # one precedes the opener of another call, if that may come
    body_start: str | None = None  # how a call begins if the model forgets the opener
    unmarked_starts: tuple[str, ...] = ()  # what may begin such a call in an answer
    unmarked_starts_in_thinking: tuple[str, ...] = ()

    # What its templates ask of a conversation.
    needs_short_ids = False  # ids of ID_LENGTH letters and digits
    one_call_per_message = False
    needs_result_after_call = False  # a result is taken to be that of the last call
    needs_calls_without_text = False  # there is no place for text before a call, but for reasoning

    @property
    def opener(self) -> str:
        """The marker that begins a call."""
        return self.markers[0]

    @abstractmethod
    def is_used_by(self, template: str) -> bool:
        """Whether a chat template with this text writes calls in this format."""

    @abstractmethod
    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        """Reads what follows an opener or, unless `is_marked`, text that may be a call."""

    @abstractmethod
    def call_rule(self, name: str, arguments: str) -> str:
        """A call of the tool `name`, whose arguments follow the rule `arguments`."""

    def arguments_rule(self, grammar: "GrammarBuilder", tool: "Tool") -> str:
        """The arguments that fit a tool's schema."""
        return grammar.json_arguments(tool)

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        """All that follows one opener."""
        return grammar.any_call()

    def unmarked_rules(self, grammar: "GrammarBuilder") -> tuple[list[str], str]:
        """Rules for calls without an opener, and a Lark suffix that keeps prose from being one."""
        return [], ""

    def listed(self, tool: dict[str, Any]) -> dict[str, Any]:
        """A caller's tool, as its templates can list it."""
        return tool

    def written(self, calls: list[Function]) -> str | None:
        """A message's calls as text, if there are templates that leave it to the content."""
        return None


def json_head(name: str, key: str) -> str:
    """The terminal for a call in JSON, up to its arguments."""
    return quoted(f'{{"name": {quoted(name)}, "{key}": ')
