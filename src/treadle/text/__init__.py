"""Text to token ids and back: tokenizers, chat templates, tool parsers and structured output."""

from treadle.text.chat.messages import gather_images
from treadle.text.chat.template import ChatTemplate
from treadle.text.detokenizer import Detokenizer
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
