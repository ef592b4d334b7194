"""How each family of models writes its tool calls.

A format is one class: how a chat template shows it, how a reply in it is parsed, and its rules in a
grammar. To add one, subclass `ToolFormat` and list it in `TOOL_FORMATS`.
"""

from treadle.text.thinking import THINKING_TAGS
from treadle.text.tool_formats.base import ToolFormat
from treadle.text.tool_formats.harmony import HarmonyFormat
from treadle.text.tool_formats.literal import PythonLinesFormat, PythonListFormat, QuoteTokenFormat
from treadle.text.tool_formats.marked import (
    JsonListFormat,
    LlamaFormat,
    MistralFormat,
    MistralIdFormat,
    MistralListFormat,
)
from treadle.text.tool_formats.tagged import ArgKeyFormat, HermesFormat, XmlFormat

# By name. A template has the first format that it uses, so the more specific come first.
TOOL_FORMATS: dict[str, ToolFormat] = {
    each.name: each
    for each in (
        XmlFormat(),
        ArgKeyFormat(),
        MistralListFormat(),
        MistralIdFormat(),
        MistralFormat(),
        HermesFormat(),
        LlamaFormat(),
        QuoteTokenFormat(),
        HarmonyFormat(),
        PythonListFormat(),
        PythonLinesFormat(),
        JsonListFormat("json-list", "<|tool_call|>"),
        JsonListFormat("closed-json-list", "<TOOLCALL>", "</TOOLCALL>"),
    )
}
# The control tokens that parsers and grammars see as text.
MARKERS = frozenset(marker for each in TOOL_FORMATS.values() for marker in each.markers).union(
    *(tags.markers for tags in THINKING_TAGS)
)


def tool_format_of(template: str) -> ToolFormat | None:
    """The format in which a chat template writes calls, if it is a known one."""
    return next((each for each in TOOL_FORMATS.values() if each.is_used_by(template)), None)
