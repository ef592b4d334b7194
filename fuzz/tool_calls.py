"""Replies with reasoning and tool calls in every form. Whole and in pieces, they must agree.

An input is a byte for the form and the thinking tags, one of options, one that seeds the cuts, and
the text.
"""

import json
import random

import atheris

from fuzz._running import run
from tests.text.test_output_parser import TOOLS, TWO_CALLS, parse
from tests.text.test_schemas import written
from treadle.text.output_spec import OutputSpec
from treadle.text.thinking import THINKING_TAGS
from treadle.text.tool_formats import MARKERS, TOOL_FORMATS

_FORMS = [*TOOL_FORMATS.values(), None]
_WORDS = [*sorted(MARKERS), "<function=f>", "</function>", "</parameter>", "\\ud800", "\n", "\\"]
_WORDS += [f"<parameter={key}>" for key in TOOLS["f"].parameters["properties"]]
_WORDS += ['"name": "f"', '"arguments": ', "null", "1e999", "9" * 50, *'{}[]",:;']


def check(data):
    if len(data) < 3:
        return
    form, text = _FORMS[data[0] % len(_FORMS)], data[3:].decode(errors="replace")
    single, must_call, has_format, is_thinking, is_cut, stops, *thinking = (
        bool(data[1] >> bit & 1) for bit in range(8)
    )
    tags = THINKING_TAGS[data[0] // len(_FORMS) % len(THINKING_TAGS)]
    spec = OutputSpec(
        thinking=None if thinking[0] else tags,
        later_thinking=tags if thinking[1] else None,
        is_thinking=is_thinking and not thinking[0],
        tool_format=form,
        tools=TOOLS,
        parallel=not single,
        must_call=must_call,
        response_format=object()
        if has_format
        else None,  # the parser asks only whether there is one
    )
    stop = ["i \n<", "é", "[TO"] if stops else []
    whole = parse(spec, text, is_cut, stop)
    cuts = sorted(random.Random(data[2]).choices(range(len(text) + 1), k=len(text) // 6))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(spec, pieces if data[2] % 4 else list(text), is_cut, stop) == whole
    json.dumps(whole, ensure_ascii=False).encode()  # a lone surrogate could not be sent


def mutate(data, max_size, seed):
    chance = random.Random(seed)
    if len(data) < 3 or chance.random() < 0.5:
        return atheris.Mutate(data, max_size)
    place = chance.randint(3, len(data))
    rest = data[place + chance.choice([0, 0, 1, 10]) :]
    return (data[:place] + chance.choice(_WORDS).encode() + rest)[:max_size]


def _seeds():
    arguments = {"text": "a'\n", "items": [{"b": None}, 1.5]}
    for form, text in [*TWO_CALLS, *((form, written(form, arguments)) for form in TOOL_FORMATS)]:
        for lead in ("", "<think>a\n</think>\n\nHi \n"):
            yield bytes([_FORMS.index(TOOL_FORMATS[form]), 0, 1]) + (lead + text).encode()


if __name__ == "__main__":
    run("tool_calls", check, list(_seeds()), mutate)
