# ruff: noqa
from treadle.text.tokenizer.gguf_export import *
