"""Runs grammars without a model, over a vocabulary of single bytes."""

import base64
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from treadle.text import load_tokenizer
from treadle.text.constraining.constraints import read_response_format
from treadle.text.constraining.grammars import write_grammar
from treadle.text.constraining.guidance import GrammarVocabulary
from treadle.text.constraining.masks import has_token
from treadle.text.replies.parsing import Shape

END = 256
_ENDING = b'"]}<\n,'  # a walk favours these, so that it ends


@cache
def vocabulary():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tokenizer.model"
        path.write_bytes(
            b"".join(b"%s %d\n" % (base64.b64encode(b"%c" % i), i) for i in range(256))
        )
        return GrammarVocabulary(load_tokenizer(path)._codec, END + 1)


def guide_for(wanted):
    """For a `Shape`, or a `response_format`."""
    shape = wanted if isinstance(wanted, Shape) else Shape(format=read_response_format(wanted))
    return vocabulary().guides(write_grammar(shape), "it", [END], 1)[0]


def allows(wanted, text):
    guide = guide_for(wanted)
    for byte in text.encode():
        if not has_token(guide.allowed, byte):
            return False
        guide.advance(byte)
    return has_token(guide.allowed, END)


def walk(wanted, seed, longest=600):
    """A random text that the grammar allows, or None if it goes on for too long."""
    guide, chance, data = guide_for(wanted), random.Random(seed), bytearray()
    while len(data) < longest:
        bits = np.unpackbits(guide.allowed.view(np.uint8), bitorder="little")
        ids = np.flatnonzero(bits).tolist()
        ending = [i for i in ids if i == END or i in _ENDING]
        token = chance.choice(ending if ending and chance.random() < 0.3 else ids)
        if token == END:
            return data.decode()
        data.append(token)
        guide.advance(token)
    return None
