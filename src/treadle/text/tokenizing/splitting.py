# ruff: noqa
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS as SPLITTINGS
