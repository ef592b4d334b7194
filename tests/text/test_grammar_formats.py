"""A caller's own grammar, in GBNF or Lark."""

import itertools
import re

import pytest

from tests.support.grammars import allows, matcher_for
from treadle import InputError
from treadle.text.grammar.response_format import read_response_format
from treadle.text.output_spec import OutputSpec
from treadle.text.thinking import THINKING_TAGS


def grammar(text):
    return {"type": "grammar", "grammar": text}


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ('root ::= word "ab"\nword ::= [a-b]+', "[ab]+ab"),  # a greedy lexer would never end this
        ('root ::= word "ab" | "c" root\nword ::= [a-b]+', "c*[ab]+ab"),
        ('root ::= ("ab" | "a") tail\ntail ::= "bc" | "c" tail', "(ab|a)c*bc"),
        ('root ::= | root "a" # left recursion', "a*"),
        ('root ::=\n  "a"{2} (\n "b" | "c"{ 1, }\n)? |\n "b"{0,2}+', "aa(b|c+)?|b*"),
        ('my-rule ::= [^a] "a"{0}\nmy_rule ::= .\nroot ::= my-rule my_rule', "[bc]."),
    ],
)
def test_gbnf_means_what_its_regex_does(text, pattern):
    for length in range(5):
        for word in map("".join, itertools.product("abc", repeat=length)):
            assert allows(grammar(text), word) == bool(re.fullmatch(pattern, word)), word


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        (r'root ::= "\u00e9\x41\"\\\n#" [\U0001F600-\U0001F64F]', 'éA"\\\n#🙂', "éA"),
        (r"root ::= [-+/\]^&~[]+ [a-] [^\x00-\uD800] .", "-+/]^&~[-🙂\n", ",-🙂\n"),
        ('root ::= "(" root* ")"', "(()(()))", "(()"),
        ("root ::= " + "(" * 200 + '"a"' + ")" * 200, "a", ""),
        ('?start: "a" NUMBER+\n%import common.NUMBER\n%ignore " "', "a 1 2.5", "a b"),
        ("// it's Lark\nsum: N ('+' N | '\"')*\nN: /[0-9']/", "1+'\"", "1+"),
        ('start: "::=" item\nitem: %json {"type": "boolean"}', "::=true", "::=1"),
    ],
)
def test_notations(text, good, bad):
    assert allows(grammar(text), good)
    assert not allows(grammar(text), bad)
    thinking = OutputSpec(
        thinking=THINKING_TAGS[0], response_format=read_response_format(grammar(text))
    )
    assert allows(thinking, good)
    assert allows(thinking, f"<think>Hm.</think>\n\n{good}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a ::= "a"', "no rule named 'root'"),
        ("root ::= b", "no rule named 'b'"),
        ('root ::= "a"\nb ::= "b', "line 2 .* bad syntax"),
        ('root ::= ("a"', r"a \( without"),
        ('root ::= "a")', r"a \) without"),
        ("root ::= *", "nothing to repeat"),
        (r"root ::= [\d]", r"unknown escape \\d"),
        (r'root ::= "\ud800"', "lone surrogate"),
        ("root ::= <think>", "write its text in quotes"),
        ("root ::= root", "no text fits it"),
        ("start: other", "other"),
        ("", "needs a rule"),
        (None, "must be a string"),
    ],
)
def test_a_bad_grammar_is_told_why(text, message):
    with pytest.raises(InputError, match=message):
        matcher_for(grammar(text))
