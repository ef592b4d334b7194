"""Runs grammars without a model, over a vocabulary of single bytes."""

import base64
import json
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from treadle.text import load_tokenizer
from treadle.text.grammar.compiler import GrammarCompiler
from treadle.text.grammar.masks import has_token
from treadle.text.grammar.response_format import read_response_format
from treadle.text.output_parser import OutputParser
from treadle.text.output_spec import OutputSpec
from treadle.text.tool_formats import TOOL_FORMATS
from treadle.text.tools import joined_calls, read_tools

END = 256
# A walk favours these, so that it ends.
_ENDINGS = [b'"', b"]", b"}", b",", b'z"', b"\n</parameter>\n</", b"\n</parameter>\n<p"]
_OTHER_ENDINGS = [b'<|"|>', b"</arg_value>", b"'", b")"]


@cache
def compiler():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tokenizer.model"
        path.write_bytes(
            b"".join(b"%s %d\n" % (base64.b64encode(b"%c" % i), i) for i in range(256))
        )
        return GrammarCompiler(load_tokenizer(path), END + 1)


def matcher_for(wanted):
    """For a `OutputSpec`, or a `response_format`."""
    spec = (
        wanted
        if isinstance(wanted, OutputSpec)
        else OutputSpec(response_format=read_response_format(wanted))
    )
    return compiler().matchers(spec, [END], 1)[0]


def allows(wanted, text):
    matcher = matcher_for(wanted)
    for byte in text.encode():
        if not has_token(matcher.allowed, byte):
            return False
        matcher.advance(byte)
    return has_token(matcher.allowed, END)


def walk(wanted, seed, longest=600):
    """A random text that the grammar allows, or None if it goes on for too long."""
    matcher, chance, data = matcher_for(wanted), random.Random(seed), bytearray()
    phrase, form = b"", getattr(getattr(wanted, "tool_format", None), "name", "")
    known = _ENDINGS + _OTHER_ENDINGS * form.startswith(("quote", "arg", "python"))
    while len(data) < longest:
        bits = np.unpackbits(matcher.allowed.view(np.uint8), bitorder="little")
        ids = np.flatnonzero(bits).tolist()
        if not (phrase and bits[phrase[0]]):
            endings = [text for text in known if bits[text[0]]]
            phrase = chance.choice(endings) if endings and chance.random() < 0.3 else b""
        token, phrase = phrase[0] if phrase else chance.choice(ids), phrase[1:]
        if token == END or (bits[END] and chance.random() < 0.2):
            return data.decode()
        data.append(token)
        matcher.advance(token)
    return None


def json_format(schema):
    return {"type": "json_schema", "schema": schema}


def call_spec(form, parameters, **more):
    """One call of the strict tool `f`."""
    tools = read_tools([{"name": "f", "parameters": parameters, "strict": True}])
    settings = {"tools": tools, "must_call": True, "parallel": False} | more
    return OutputSpec(tool_format=TOOL_FORMATS[form], **settings)


def arguments_in(spec, text):
    """Of each call, as the parser reads them."""
    parser = OutputParser(spec)
    parser.push(text)
    parser.finish(is_cut=False)
    assert not parser.is_in_call, text
    return [json.loads(call["function"]["arguments"]) for call in joined_calls(parser.take().calls)]
