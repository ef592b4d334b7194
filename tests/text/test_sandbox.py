"""A template comes with a model's files, from anyone."""

import itertools
import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.support.tool_templates import TEMPLATES
from treadle.errors import InputError
from treadle.text import ChatTemplate, load_tokenizer
from treadle.text.chat import sandbox

HI = [{"role": "user", "content": "Hi"}]
BIG = "{% set big = 'x' * 500000 %}"
ONE_HASH = "{% set pairs = range(0, 60000 * (2**61 - 1), 2**61 - 1) | batch(2) %}"
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


def doubling(start, step):
    return (
        f"{{% set n = namespace(v={start}) %}}"
        f"{{% for i in range(99) %}}{{% set n.v = {step} %}}{{% endfor %}}{{{{ n.v }}}}"
    )


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return load_tokenizer(tiny.folder)


@pytest.mark.parametrize(
    "template",
    [
        FOREVER.replace("BODY", ""),
        "{% macro f(n) %}{% if n %}{% set a, b = f(n - 1), f(n - 1) %}{% endif %}{% endmacro %}"
        "{{ f(50) }}",
        "{% set all = range(99999) | list %}{{ all | reject('in', all) | list }}",
        "{{ ([[1]] * 60000) | sum(start=[]) | length }}",
        ONE_HASH + "{{ dict(pairs) | length }}",
        ONE_HASH + "{{ namespace(pairs) }}",
        "{{ (['a'] * 9000) | sort(attribute='0.' * 200000 + '0') }}",
        "{% set t, d = (1,) * 120000, {} %}"
        + ("{% if d[t]" + " or d[t]" * 30 + " %}{% endif %}") * 20,
        "{% set a, b = [1] * 99999, [1] * 99999 %}{{ a" + " == b == a" * 500 + " }}",
    ],
    ids=itertools.count(),
)
def test_time_is_bounded(template, tokenizer, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.1)
    with pytest.raises(InputError, match="ran for more than"):
        ChatTemplate(tokenizer, template).render(HI)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'x' * 10**8 }}",
        "{{ 10**7 * [1] }}",
        "{{ 9 ** (9 ** 7) }}",
        "{{ 'x'.ljust(10**8) }}",
        "{{ 'x' | center(10**8) }}",
        "{{ 'x' | indent(10**8, true) }}",
        "{{ [1] | batch(10**7, 0) | list }}",
        "{{ [[1]] | tojson(indent=10**8) }}",
        "{{ '%100000000d' % 1 }}",
        "{{ '%*d' | format(10**8, 1) }}",
        "{{ '%(a)100000000d' % {'a': 1} }}",
        "{{ '%100000000d' is odd }}",
        "{{ '{:100000000}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**8) }}",
        "{{ '\t'.expandtabs(10**8) }}",
        "{{ (1).to_bytes(10**8) }}",
        BIG + "{{ ('{0}' * 200).format(big) }}",
        BIG + "{{ big.replace('x', 'y' * 200) }}",
        BIG + "{{ big | replace('', 'y' * 200) }}",
        BIG + "{{ big.join('y' * 200) }}",
        BIG + "{{ range(200) | join(big) }}",
        BIG + "{{ range(200) | map(attribute='a', default=big) | sort }}",
        BIG + "{{ range(200) | groupby('a', default=big) | length }}",
        BIG + "{{ ('{0.v}' * 200).format(namespace(v=big)) }}",
        BIG + "{{ [(big | safe).upper] * 200 }}",
        BIG + "{% for i in range(200) %}{{ big }}{% endfor %}",
        BIG + "{% set x %}{% for i in range(200) %}{{ big }}{% endfor %}{% endset %}",
        doubling("'x'", "n.v ~ n.v"),
        doubling("'x'", "n.v + n.v"),
        doubling("3", "n.v * n.v"),
        doubling("'x' * 9999", "[n.v, n.v]"),
        doubling("'x' * 9999", "dict(a=n.v, b=n.v)"),
        doubling("'\"'", "n.v | tojson"),
        "{% macro f(x) %}{{ g(x, x) }}{% endmacro %}{% macro g() %}{{ f(varargs) }}{% endmacro %}"
        "{{ f('x' * 9999) }}",
    ],
)
def test_memory_is_bounded(template, tokenizer):
    chat = ChatTemplate(tokenizer, template)
    ChatTemplate(tokenizer, "chatml").render(HI)  # imports are not to be measured
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"failed: (it (makes|passes|formats)|.* is unsafe)"):
            chat.render(HI)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    [
        FOREVER.replace("BODY", "{% set c = big[1:] %}"),
        "{{ ([namespace(v=big)] * 400) | join(attribute='v') }}",
        "{{ ([cycler(big)] * 400) | min(attribute='current') }}",
    ],
)
def test_many_values_add_up(template, tokenizer):
    with pytest.raises(InputError, match="too much memory"):
        ChatTemplate(tokenizer, BIG + template).render(HI)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ a }}" + " " * 2**18, "longer than"),
        ("{{a}}" * 6000, "names, values and signs"),
        (f"{{% for {'x' * 50000} in a %}}{'{% include a %}' * 99}{{% endfor %}}", "compiles to"),
        ("{{ " + "(" * 5000 + " }}", "recursion"),
    ],
    ids=itertools.count(),
)
def test_compiling_is_bounded(template, message, tokenizer):
    with pytest.raises(InputError, match=message):
        ChatTemplate(tokenizer, template).render(HI)


def test_a_long_chain_of_lazy_filters_is_freed(tokenizer, monkeypatch):
    """From Python 3.12 on, this overflowed the C stack."""
    monkeypatch.setattr(sandbox, "SECONDS", 100)
    template = (
        "{% set n = namespace(v={}) %}{% for i in range(9000) %}{% set n.v = n.v"
        + " | items" * 8
        + " %}{% endfor %}{% set n.v = 'freed' %}{{ n.v }}"
    )
    assert ChatTemplate(tokenizer, template).render(HI) == "freed"


def test_a_class_cannot_be_reached_by_subscript(tokenizer):
    """`dict['a']` was a type alias: it had every method, and doubled unseen when nested."""
    with pytest.raises(InputError, match="has no attribute 'a'"):
        ChatTemplate(tokenizer, "{{ dict['a'].clear(messages[0]) }}").render(HI)


@pytest.mark.parametrize(
    "expression",
    [
        "cycler.__init__.__globals__",
        "raise_exception.__globals__['json']",
        "'{0.__class__.__mro__}'.format(1)",
        "('' | attr('__class__')).mro()",
        "self._TemplateReference__context.environment",
        "{}.keys().mapping.copy()",
        "([1] | map('abs')).throw(1)",
        "[1] - {}.keys()",
    ],
)
def test_python_is_out_of_reach(expression, tokenizer):
    with pytest.raises(InputError, match="unsafe"):
        ChatTemplate(tokenizer, f"{{{{ {expression} }}}}").render(HI)


def test_ordinary_templates_render_as_in_plain_jinja(tokenizer):
    template = """
    {% for m in messages * 2 if m.role %}{{ loop.length }}{{ loop.last }}{{ loop.cycle(1, 2) }}
    {{ '{} {:>4} {a}'.format(m.role, 2 ** 5, a=1) ~ none ~ unset }} {{ '%5.2f%%' % 1.5 }}
    {{ ', '.join(m.keys() | map('upper')) }} {{ m.content[::-1].strip('H').replace('i', 'o') }}
    {% for k, v in m | dictsort %}{{ (k, v) }} {{ 'a\nb' | indent(2) }}{% endfor %}
    {% endfor %}{% set a, b = [3 is odd, 4 is divisibleby 2] %}{{ a }}{{ b }}
    {% for x in [[1, [2]]] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}
    {% macro f() %}{{ varargs }}{{ caller() }}{% endmacro %}{% call f(1) %}a{% endcall %}
    {% filter upper %}{{ messages | map(attribute='role') | unique | join('-') }}{% endfilter %}
    {% for g in messages | groupby('role') %}{{ g.grouper }}{{ g.list }}{% endfor %}{{ 1 < 2 < 3 }}
    {% set n, c = namespace({'a': 1}, b=dict([(1, 2)], c=3)), cycler(4, 5) %}{{ n.a }}{{ n['b'] }}
    {{ c.next() }}{{ c.current }}{{ '{{a.b}} {:.1f}'.format(2) }}{{ f.name }}
    {% for x in [] %}{% else %}{{ [1, 2] | sum }}{{ {'a': 1}.get('a') }}{% endfor %}
    """
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    expected = plain.from_string(template).render(messages=HI)
    assert ChatTemplate(tokenizer, template).render(HI) == expected


def test_lookups_are_those_of_plain_jinja(tokenizer):
    template = """{% set d, n = {'items': 1, 'a': 2}, namespace(a=none, _b=3, f='{}'.format) %}
    {{ d.a }} {{ d.items() | list }} {{ d.b is defined }} {{ n.a }} {{ n.c is defined }}
    {{ n._b is defined }} {{ n.f(4) }}"""
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    assert ChatTemplate(tokenizer, template).render(HI) == plain.from_string(template).render()


def test_many_messages_get_more_time_up_to_a_limit(tokenizer, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.1)
    endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    for count, seconds in ((1, "0.1"), (1000, "0.2"), (3000, "0.2")):
        with pytest.raises(InputError, match=f"more than {seconds} s"):
            ChatTemplate(tokenizer, endless).render(HI * count)


def test_a_long_conversation_is_within_the_limits(tokenizer):
    turn = [{"role": role, "content": "word " * 1000} for role in ("user", "assistant")]
    assert len(ChatTemplate(tokenizer, TEMPLATES["xml"]).render(turn * 500)) > 5_000_000
