"""What only a model's tokenizer can tell, which takes too long to build for a listing."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from treadle.checkpoints.sources import locate_offline
from treadle.errors import TreadleError


class TextFacts(NamedTuple):
    template: str  # for chats; empty if it has none
    capabilities: tuple[str, ...]  # any of tools, thinking and insert


@lru_cache(maxsize=1024)
def text_facts(source: str, digest: str, vocab_size: int) -> TextFacts:
    """The facts of a model on this machine. They are remembered for as long as `digest` holds."""
    from treadle.text import ChatTemplate
    from treadle.text.infill import infill_format
    from treadle.text.tokenizer.process import read_tokenizer_apart

    # Built in this process, it would pause the replies of any models that are running.
    tokenizer, has = read_tokenizer_apart(locate_offline(source), vocab_size), {}
    with suppress(TreadleError):  # it has no chat template
        template = ChatTemplate(tokenizer).capabilities(tools=[])
        has = {"tools": template.supports_tools, "thinking": template.thinking is not None}
    has["insert"] = infill_format(tokenizer) is not None
    return TextFacts(tokenizer.chat_template or "", tuple(name for name in has if has[name]))
