# ruff: noqa
from treadle.text.tokenizer.gguf import *
