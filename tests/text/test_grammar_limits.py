"""No grammar can end the process, whatever its spec. The hostile ones run in a capped child."""

import gc
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fuzz import grammars as fuzzer
from tests.support.grammars import END, allows, call_spec, compiler, json_format, matcher_for
from treadle import InputError
from treadle.text.grammar.masks import has_token
from treadle.text.grammar.response_format import read_response_format
from treadle.text.grammar.worker_pool import GrammarWorker
from treadle.text.output_spec import OutputSpec

_CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from tests.text.test_grammar_limits import *
try:
    matcher = matcher_for(WANTED)
    for byte in TEXT:
        matcher.advance(byte)
    print("followed")
except InputError as error:
    print(error)
print(allows(regex("a+"), "aa"), psutil.Process().memory_info().rss < 200 * 2**20)
"""


def regex(pattern):
    return {"type": "regex", "pattern": pattern}


def lark(text):
    return {"type": "grammar", "grammar": f"start: {text}"}


def chain(length, link=lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]}):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


def copies():
    """llguidance copies the constant for each choice, which makes 2 GB."""
    return {"allOf": [{"const": "x" * 10**6}, {"anyOf": [{"minLength": 1}] * 2000}]}


def workers():
    parents = {child.pid for child in psutil.Process().children()}
    return {process for process in psutil.process_iter(["ppid"]) if process.info["ppid"] in parents}


def workers_before():
    """With a new vocabulary, whose grammars will have new workers."""
    compiler.cache_clear()
    return workers()


@pytest.mark.parametrize(
    ("wanted", "text", "outcome"),
    [
        ("json_format(chain(1000))", b'{"a":' * 1000, "followed"),
        *(
            pytest.param(*row, marks=pytest.mark.extended)
            for row in [
                ("call_spec('xml', chain(1000))", b"<tool_call>", "followed"),
                ("lark('X\\nA: /a?/\\nX: ' + 'A ' * 4000 + '/a{450}/')", b"a" * 50, "too many"),
                ("json_format(copies())", b"", "limits of 512 MiB"),
            ]
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_process_outlives_a_hostile_grammar(wanted, text, outcome):
    program = _CAPPED.replace("WANTED", wanted).replace("TEXT", repr(text))
    root, env = Path(__file__).parents[2], os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=root, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    said, afterwards = done.stdout.splitlines()
    assert outcome in said
    assert afterwards == "True True"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: regex("a?" * 20000), "20,000 groups and repeats in a regex.* 4,096"),
        (lambda: json_format({"pattern": "a?" * 20000}), "groups and repeats"),
        (lambda: json_format({"patternProperties": {"a?" * 20000: {}}}), "groups and repeats"),
        (lambda: call_spec("xml", {"properties": {"a": {"pattern": "a?" * 20000}}}), "repeats"),
        (lambda: lark('"a"? ' * 20000), "groups and repeats in a line"),
        *(
            (lambda unit=unit: regex(unit * 257), "257 optional parts in a row.* 256")
            for unit in ["a?", "a*?", "(a|)", "(?:|ab)+", "[^)]{0,2}", r"(\(?)", r"\p{L}?"]
        ),
        (lambda: regex(f"x({'a?' * 200})({'b?' * 200}|c)"), "400 optional parts"),
        (lambda: json_format({"pattern": "a?" * 2000}), "optional parts"),
        (lambda: lark(f"/{'a?' * 2000}/"), "optional parts"),
        (lambda: {"type": "grammar", "grammar": "root ::= " + '"a"?\n' * 2000}, "optional parts"),
        (lambda: regex("a" * 10**6), "characters in a regex"),
        (lambda: lark('"a"\n|' * 10**5), "characters in the grammar"),
        (lambda: json_format(chain(5000)), "5,001 definitions"),
        (lambda: json_format({"enum": [0] * 10**6}), "200,000 JSON values"),
        (lambda: json_format({"const": "a" * 10**7}), "4,194,304 characters"),
        (lambda: json_format({"const": 10**5000}), "an integer of more than"),
        (lambda: call_spec("xml", chain(200, lambda ref: ref)), "nest past the limit"),
        (lambda: call_spec("xml", chain(40, lambda ref: {"anyOf": [ref] * 2})), "multiply"),
    ],
)
def test_past_a_limit_nothing_is_compiled(make, message):
    before = workers()
    with pytest.raises(InputError, match=message):
        matcher_for(make())
    assert workers() <= before


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("a?" * 256, "a" * 256),
        ("ab?" * 1000, "a" * 1000),
        ("(a?b)" * 1000, "b" * 1000),
        ("|".join(f"a?{i}?" for i in range(1000)), "999"),
        ("[?*]" * 1000, "?" * 1000),
    ],
    ids=lambda value: value[:8],
)
def test_many_optional_parts_are_followed_if_few_are_in_a_row(pattern, text):
    assert allows(regex(pattern), text)


def test_equal_formats_share_one_worker():
    before = workers_before()
    matchers = [matcher_for(json_format({"enum": ["ab", "cd"]})) for _ in range(100)]
    for matcher, text in zip(matchers, [b'"a', b'"c'] * 50, strict=True):
        for byte in text:
            matcher.advance(byte)
    assert [has_token(matcher.allowed, ord("b")) for matcher in matchers] == [True, False] * 50
    assert len(workers() - before) == 1


def test_a_worker_serves_one_small_grammar_after_another():
    before, seen = workers_before(), set()
    for i in range(12):
        assert allows(regex(f"n{i}"), f"n{i}")
        assert not allows(regex(f"n{i}"), f"n{i - 8}")
        seen |= workers() - before
    assert len(seen) == 8


def test_a_collected_reply_leaves_no_broken_worker():
    workers_before()
    matcher = matcher_for(regex("cycle"))
    matcher.advance(ord("c"))
    matcher.itself = matcher
    for i in range(8):
        matcher_for(regex(f"m{i}"))
    del matcher
    gc.collect()
    for i in range(3):
        assert allows(regex(f"o{i}"), f"o{i}")


def test_waiting_replies_hold_few_workers():
    workers_before()
    first = matcher_for(regex("xyz"))
    first.advance(ord("x"))
    before = workers()
    matchers = [matcher_for(regex(f"a{i}")) for i in range(40)]
    for _ in range(600):  # until those that were let go have ended
        if len(workers() - before) <= 33:
            break
        psutil.wait_procs(workers() - before, timeout=0.1)
    assert len(workers() - before) <= 33  # one of which is spare
    matchers[0].advance(ord("a"))
    first.advance(ord("y"))
    assert has_token(matchers[0].allowed, ord("0"))
    assert has_token(first.allowed, ord("z"))


@pytest.mark.parametrize("fault", ["a crash", "an error"])
def test_one_reply_fails_alone_in_a_shared_worker(fault):
    before = workers_before()
    spec = OutputSpec(response_format=read_response_format(regex(f"[ab]c|{fault}!")))
    failing, other = compiler().matchers(spec, [END], 2)
    failing.advance(ord("a"))
    other.advance(ord("b"))
    if fault == "a crash":
        [worker] = workers() - before
        worker.kill()
    failing.submit(ord("z"))
    other.submit(ord("c"))
    with pytest.raises(InputError):
        failing.advance(ord("z"))
    other.advance(ord("c"))
    assert other.is_complete


def test_a_reply_outlives_its_worker():
    before = workers_before()
    matcher = matcher_for(regex("lives"))
    for byte in b"lives":
        for worker in workers() - before:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        matcher.advance(byte)
    assert matcher.is_complete


def test_a_reply_that_ends_two_workers_fails(monkeypatch):
    matcher = matcher_for(regex("ab(cd|ef)ghi"))
    matcher.advance(ord("a"))
    ask = GrammarWorker.ask  # a worker ends at a question that it cannot read
    monkeypatch.setattr(
        GrammarWorker,
        "ask",
        lambda self, *said: ask(self, *(said if type(said[0]) is str else [None])),
    )
    with pytest.raises(InputError, match="more than the limits"):
        matcher.advance(ord("b"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_workers_of_its_own():
    wanted = regex("[ab]|x(yz|zy)")
    matcher_for(wanted)
    if (child := os.fork()) == 0:
        try:
            matcher_for(wanted).advance(ord("a"))  # which has the id of the parent's next reply
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert allows(wanted, "xyz")


def test_workers_come_back_after_they_are_killed():
    before = workers_before()
    assert allows(regex("again"), "again")
    [worker] = workers() - before
    parent = worker.parent()
    for process in (worker, parent):
        process.kill()
        psutil.wait_procs([process], timeout=60)
    assert allows(regex("again"), "again")


def test_a_long_constant_is_followed():
    text = '"' + "é " * 350 + '"'
    assert allows(json_format({"const": text[1:-1]}), text)


@pytest.mark.extended
def test_the_fuzzer_finds_nothing_in_its_first_inputs():
    assert [fuzzer.check(seed) for seed in range(60)].count(("schema", "finished")) > 15
