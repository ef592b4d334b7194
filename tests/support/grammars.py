"""Runs grammars without a model, over a vocabulary of single bytes."""

import base64
import json
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from treadle.text import load_tokenizer
from treadle.text.constraining.constraints import read_response_format
from treadle.text.constraining.guidance import GrammarVocabulary
from treadle.text.constraining.masks import has_token
from treadle.text.forms import CallForm
from treadle.text.replies.parsing import MessageParser, Shape
from treadle.text.replies.pieces import joined_calls
from treadle.text.tools import read_tools

END = 256
# A walk favours these, so that it ends.
_ENDINGS = [b'"', b"]", b"}", b",", b'z"', b"\n</parameter>\n</", b"\n</parameter>\n<p"]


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
    return vocabulary().guides(shape, [END], 1)[0]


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
    phrase = b""
    while len(data) < longest:
        bits = np.unpackbits(guide.allowed.view(np.uint8), bitorder="little")
        ids = np.flatnonzero(bits).tolist()
        if not (phrase and bits[phrase[0]]):
            endings = [text for text in _ENDINGS if bits[text[0]]]
            phrase = chance.choice(endings) if endings and chance.random() < 0.3 else b""
        token, phrase = phrase[0] if phrase else chance.choice(ids), phrase[1:]
        if token == END or (bits[END] and chance.random() < 0.2):
            return data.decode()
        data.append(token)
        guide.advance(token)
    return None


def json_format(schema):
    return {"type": "json_schema", "schema": schema}


def call_shape(form, parameters, **more):
    """One call of the strict tool `f`."""
    tools = read_tools([{"name": "f", "parameters": parameters, "strict": True}])
    settings = {"tools": tools, "must_call": True, "parallel": False} | more
    return Shape(form=CallForm(form), **settings)


def arguments_in(shape, text):
    """Of each call, as the parser reads them."""
    parser = MessageParser(shape)
    parser.push(text)
    parser.finish(is_cut=False)
    assert not parser.is_in_call, text
    return [json.loads(call["function"]["arguments"]) for call in joined_calls(parser.take().calls)]
