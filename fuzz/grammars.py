"""Random schemas, regexes and grammars, sensible or hostile, and random walks through them.

Each must compile or be refused, in bounded time, and leave this process small. Whatever a walk
writes must be valid, as jsonschema or Pydantic's regexes judge. The compiler is native code in
another process, where coverage would be no guide, so this needs no atheris:

    python -m fuzz.grammars SECONDS [FIRST_SEED]
"""

import itertools
import json
import random
import resource
import signal
import sys
import time
from collections import Counter

import jsonschema
from pydantic_core import SchemaValidator, core_schema

from tests.support.grammars import arguments_in, call_spec, json_format, walk
from treadle import InputError

_KEYS = ["a", "b", "c", 'é"', "title"]
_NUMBERS = [0, 1, -3, 2.5, 100, 2**53 + 1, -(2**63), 10**25 + 7, 1e308, -1e308, 1e-300]
_VALUES = [*_NUMBERS[:7], "", "a", "1", "b c", None, True, [2**53 + 1], {"a": "x"}]
_TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
_WORDS = ["type", "enum", "const", "properties", "required", "items", "prefixItems", "allOf"]
_WORDS += ["anyOf", "oneOf", "$ref", "pattern", "format", "minimum", "maxItems", "minLength"]
_WORDS += ["propertyNames", "additionalProperties", "patternProperties", "multipleOf", "not"]
_COUNTS = ["?", "*", "+", "{2}", "{0,3}", "{999}", "{0,100000}"]
_MOST_SECONDS, _MOST_MIB = 60, 400  # for an input, on a busy machine; and for this process


def _schema(chance, depth):
    def inner():
        return _schema(chance, depth - 1)

    def some(make):
        return [make() for _ in range(chance.randint(1, 3))]

    def keys():
        return chance.sample(_KEYS, chance.randint(0, 3))

    def maybe(**makers):
        return {word: make() for word, make in makers.items() if chance.random() < 0.35}

    def number():
        return chance.choice(_NUMBERS)

    def count():
        return chance.randint(0, 3)

    match chance.randrange(10 if depth else 5):
        case 0:
            return {"type": chance.choice(_TYPES[:5])}
        case 1:
            return {"enum": some(lambda: chance.choice(_VALUES))}
        case 2:
            bounds = maybe(minimum=number, maximum=number, exclusiveMinimum=number)
            return {"type": chance.choice(["integer", "number"])} | bounds
        case 3:
            pattern = maybe(pattern=lambda: f"^({_regex(chance, 2, 5)})$")
            return (
                {"type": ["string", "null"][: chance.randint(1, 2)]}
                | maybe(maxLength=count)
                | pattern
            )
        case 4:
            return {"$ref": f"#/$defs/{chance.choice('xy')}"}
        case 5:
            more = maybe(minItems=count, maxItems=count, prefixItems=lambda: some(inner))
            return {"type": "array", "items": inner()} | more
        case 6:
            return {chance.choice(["allOf", "anyOf", "oneOf"]): some(inner)}
        case 7:
            names = {"type": "string", "maxLength": 2} if count() else {"enum": keys() or ["a"]}
            return {"type": "object", "propertyNames": names, "additionalProperties": inner()}
    more = maybe(required=keys, additionalProperties=lambda: chance.choice([False, inner()]))
    if chance.random() < 0.3:
        parts = some(lambda: {"properties": {k: inner() for k in keys()}, "required": keys()})
        more[chance.choice(["allOf", "anyOf", "oneOf"])] = parts
    return {"type": "object", "properties": {key: inner() for key in keys()}} | more


def _nonsense(chance, depth):
    if not depth or chance.random() < 0.2:
        return chance.choice([*_VALUES, *_NUMBERS, *_TYPES, "#", "(", [], {}, float("nan")])
    if chance.random() < 0.25:
        return [_nonsense(chance, depth - 1) for _ in range(2)]
    sensible = _schema(chance, 1) if chance.random() < 0.5 else {}
    return sensible | {word: _nonsense(chance, depth - 1) for word in chance.sample(_WORDS, 2)}


def _chain(chance):
    """Each definition uses the next, perhaps twice."""
    link = chance.choice(
        [
            lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]},
            lambda ref: {"properties": {"a": ref, "b": ref}, "allOf": [ref]},
            lambda ref: {"type": "array", "prefixItems": [ref, ref], "minItems": 2},
            lambda ref: {"anyOf": [ref, ref], "minLength": 1},
            lambda ref: {"allOf": [ref, {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}]},
            lambda ref: ref,
        ]
    )
    length = chance.choice([5, 40, 1000, 20000])
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


def _regex(chance, depth, counts):
    if not depth:
        return chance.choice(["a", "b", "[ab]", "[^a]", ".", "é", r"\d", ""])
    parts = [_regex(chance, chance.randrange(depth), counts) for _ in range(chance.randint(1, 3))]
    return f"({chance.choice(['', '|']).join(parts)}){chance.choice(['', *_COUNTS[:counts]])}"


def _grammar(chance):
    def body(depth):
        if not depth:
            return chance.choice(['"a"', '"bc"', '""', "/[a-c]/", *names])
        parts = [body(chance.randrange(depth)) for _ in range(chance.randint(1, 3))]
        return f"({chance.choice([' ', ' | ']).join(parts)}){chance.choice(['', '', *_COUNTS])}"

    names = ["root", *(f"r{i}" for i in range(chance.choice([0, 2, 50])))]
    text = "\n".join(f"{name}: {body(3)}" for name in names)
    if chance.random() < 0.5:
        text = text.replace(":", " ::=").replace("/", "")
    place = chance.randrange(len(text))
    return text[:place] + chance.choice(["", "", "", *"()[]{}\"'\\|%#"]) + text[place:]


def check(seed):
    """Gives the kind of input, and what became of it."""
    chance = random.Random(seed)
    kind = chance.choices(["schema", "nonsense", "chain", "regex", "grammar"], [60, 20, 1, 9, 10])[
        0
    ]
    form = chance.choice([None, "xml", "hermes", "arg-key", "quote-token", "python-list"])
    if kind == "regex":
        pattern = _regex(chance, 4, len(_COUNTS)) * chance.choice([1, 1, 1, 30, 1000])
        wanted = {"type": "regex", "pattern": pattern}
    elif kind == "grammar":
        wanted = {"type": "grammar", "grammar": _grammar(chance)}
    elif kind == "chain":
        schema = _chain(chance)
    else:
        value = _schema(chance, 3) if kind == "schema" else _nonsense(chance, 3)
        is_root = isinstance(value, dict) and "properties" in value
        schema = value if is_root else {"properties": {"a": value}, "required": ["a"]}
        schema |= {"type": "object", "$defs": {name: _schema(chance, 2) for name in "xy"}}
    try:
        if kind not in ("regex", "grammar"):
            wanted = call_spec(form, schema) if form else json_format(schema)
        text = walk(wanted, seed, longest=300)
    except InputError as error:
        if len(str(error)) > 500:
            raise
        return kind, "refused"
    if text is None:
        return kind, "unfinished"
    if kind == "regex" and len(pattern) < 200 and "99" not in pattern and "00" not in pattern:
        whole = core_schema.str_schema(pattern=f"^(?:{pattern})$")  # `re` would backtrack for ever
        assert SchemaValidator(whole).isinstance_python(text), (pattern, text)
    if kind == "schema":
        [value] = arguments_in(wanted, text) if form else [json.loads(text)]
        try:
            assert jsonschema.Draft202012Validator(schema).is_valid(value), (schema, text)
        except RecursionError:  # references that loop
            return kind, "unjudged"
    return kind, "finished"


def _time_out(*_):
    raise RuntimeError(f"it took more than {_MOST_SECONDS} s")


def main(seconds, first=0):
    signal.signal(signal.SIGALRM, _time_out)
    deadline, outcomes = time.monotonic() + seconds, Counter()
    for seed in itertools.count(first):
        if time.monotonic() > deadline:
            break
        signal.alarm(_MOST_SECONDS)
        try:
            outcomes[check(seed)] += 1
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < _MOST_MIB * 1024
        except Exception as error:
            outcomes["any", "finding"] += 1
            print(f"seed {seed}: {error!r:.1500}", flush=True)
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind} {outcome}: {count}")
    return outcomes["any", "finding"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
