"""Text to token ids and back: tokenizers, chat templates and stream decoding."""

from treadle.text.chat import ChatFormat
from treadle.text.loading import as_tokenizer, load_tokenizer, read_tokenizer
from treadle.text.messages import gather_images
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer

__all__ = [
    "ChatFormat",
    "TextStream",
    "Tokenizer",
    "as_tokenizer",
    "gather_images",
    "load_tokenizer",
    "read_tokenizer",
]
