"""Text to token ids and back: tokenizers, chat templates and stream decoding."""

from treadle.text.prompts.chat import ChatFormat
from treadle.text.prompts.messages import gather_images
from treadle.text.replies.stream import TextStream
from treadle.text.tokenizing.loading import as_tokenizer, load_tokenizer, read_tokenizer
from treadle.text.tokenizing.tokenizer import Tokenizer

__all__ = [
    "ChatFormat",
    "TextStream",
    "Tokenizer",
    "as_tokenizer",
    "gather_images",
    "load_tokenizer",
    "read_tokenizer",
]
