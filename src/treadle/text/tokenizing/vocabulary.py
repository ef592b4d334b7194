# ruff: noqa
from treadle.text.tokenizer.vocabulary import *
