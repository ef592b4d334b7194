# ruff: noqa
from treadle.text.tokenizer.base import Codec
