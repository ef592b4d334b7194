# ruff: noqa
from treadle.text.tokenizer.base import SPACE_MARK
from treadle.text.detokenizer import ByteDecoder
