"""Text to token ids and back: tokenizers, chat templates, tool parsers and structured output."""

from treadle.text.chat.messages import gather_images
from treadle.text.chat.template import ChatTemplate
from treadle.text.detokenizer import Detokenizer
from treadle.text.prompts.chat import ChatFormat  # noqa: F401
from treadle.text.tokenizer import as_tokenizer, load_tokenizer, read_tokenizer
from treadle.text.tokenizer.base import Tokenizer

__all__ = [
    "ChatTemplate",
    "Detokenizer",
    "Tokenizer",
    "as_tokenizer",
    "gather_images",
    "load_tokenizer",
    "read_tokenizer",
]


def TextStream(tokenizer, *args, kept=(), **more):  # noqa: N802 TEMPORARY
    return Detokenizer(tokenizer, *args, keep_special=[*map(tokenizer.id_to_token, kept)], **more)
