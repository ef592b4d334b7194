# ruff: noqa
from treadle.text.tokenizer.gguf import *
from treadle.text.tokenizer.gguf import pre_tokenizer_name as splitting_name
