"""Conversations as agents send them, in templates that were written for less."""

import copy
import re

import pytest

from tests.support.tool_templates import TEMPLATES
from treadle.errors import InputError
from treadle.text import ChatTemplate, load_tokenizer

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks it up."}}]
NO_SYSTEM = (
    "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
)
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}<{{ m.content }}>{% endfor %}"
EVERY = TEMPLATES | {name: name for name in ("chatml", "llama-2", "llama-3")}
EVERY |= {"no system": NO_SYSTEM, "drops system": DROPS_SYSTEM}
EVERY |= {"drops calls": "{{ tools }}" + NO_SYSTEM}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(identity, arguments):
    function = {"arguments": arguments, "name": "look"}
    return {"id": identity, "type": "function", "function": function}


CALLS = [call("call_0123456789", '{"city":"Oslo"}'), call("toolu_1", "")]
CHAT = [
    said("developer", "Be brief."),
    said("user", "Weather?"),
    said("assistant", None, reasoning="Ask first.", tool_calls=CALLS),
    said("tool", "Rain", tool_call_id="call_0123456789"),
    said("tool", "Wind", tool_call_id="toolu_1"),
    said("assistant", "Wet.", tool_calls=[]),
    said("user", "Thanks"),
]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return load_tokenizer(tiny.folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_form_is_detected(name, tokenizer):
    assert ChatTemplate(tokenizer, TEMPLATES[name]).capabilities().tool_format.name == name


@pytest.mark.parametrize("name", EVERY)
def test_an_openai_history_renders(name, tokenizer):
    original = copy.deepcopy(CHAT)
    text = ChatTemplate(tokenizer, EVERY[name]).render(CHAT, tools=TOOLS)
    assert re.search("Be brief.*Weather.*look.*Oslo.*look.*Rain.*Wind.*Wet.*Thanks", text, re.S)
    assert '"city": "Oslo"' in text or "<parameter=city>\nOslo\n" in text
    assert "Looks it up." in text
    assert "developer" not in text
    assert original == CHAT


def test_ids_are_shortened_alike_in_calls_and_results(tokenizer):
    text = ChatTemplate(tokenizer, TEMPLATES["mistral-id"]).render(CHAT, tools=TOOLS)
    ids = re.findall(r"\[CALL_ID\](\w{9})\[", text)
    assert len(set(ids)) == 2
    assert ids == re.findall(r"\[RESULT\](\w{9})", text)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("place", [2, 5, 6, 7])
def test_a_late_system_message_leaves_the_prefix_alone(name, place, tokenizer):
    chat, note = ChatTemplate(tokenizer, EVERY[name]), said("system", "Now in French.")
    before = chat.render(CHAT[:place], False, TOOLS)
    after = chat.render([*CHAT[:place], note], True, TOOLS)
    takes_turns = "mistral" in name or name == "llama-2"
    if takes_turns and place != 6:  # it has to join the last turn, before the marker that ends it
        before = before[: before.rindex("[/")].rstrip()
    elif (name, place) == ("xml", 5):  # likewise, or this template would drop the reasoning
        before = before[: before.rindex("\n</tool_response>")]
    elif (name, place) == ("xml", 6):  # as it does after an answer, whoever speaks next
        before = before[: before.index("<think>")]
    assert after.startswith(before)
    assert "Now in French." in after[len(before) :]
    assert not re.search(r"\d{30}", after)
    assert "Now in French." in chat.render([*CHAT[:place], note, *CHAT[place:]], True, TOOLS)


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    "rule",
    [
        "{% if loop.first or m.role not in ('system', 'developer') %}",
        "{{ 'Be kind.' if loop.first and 'system' not in messages | map(attribute='role') }}"
        "{% if true %}",
    ],
)
def test_a_late_message_is_neither_dropped_nor_taken_for_the_first(role, rule, tokenizer):
    each = "<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}"
    chat = ChatTemplate(tokenizer, "{% for m in messages %}" + rule + each)
    for before in ([CHAT[1], CHAT[5]], [CHAT[0], CHAT[1], CHAT[5]]):
        after = chat.render([*before, said(role, "In French."), CHAT[6]])
        assert re.match(re.escape(chat.render(before)) + ".*In French.*Thanks", after, re.S)


def test_a_system_message_waits_for_the_results_of_calls(tokenizer):
    for place in (3, 4):
        messages = [*CHAT[:place], said("system", "Hurry."), *CHAT[place:]]
        text = ChatTemplate(tokenizer, TEMPLATES["hermes"]).render(messages, tools=TOOLS)
        assert re.search("Rain.*Wind.*Hurry.*Wet", text, re.S)


def test_a_template_that_takes_late_system_messages_gets_them(tokenizer):
    text = ChatTemplate(tokenizer, "chatml").render([said("user", "a"), said("developer", "b")])
    assert "<|im_start|>system\nb<|im_end|>" in text


def test_leading_system_messages_are_joined(tokenizer):
    messages = [said("system", "One."), said("developer", "Two."), said("user", "Hi")]
    text = ChatTemplate(tokenizer, TEMPLATES["mistral"]).render(messages)
    assert text == "[SYSTEM]One.\n\nTwo.[/SYSTEM][INST]Hi[/INST]"


def test_arguments_as_a_template_wants_them(tokenizer):
    adds = "{% for m in messages %}{% for c in m.tool_calls %}{{ '' + c.function.arguments }}"
    chat = ChatTemplate(tokenizer, adds + "{% endfor %}{% endfor %}")
    assert chat.render(CHAT) == '{"city":"Oslo"}'
    cut_short = [CHAT[1], said("assistant", "", tool_calls=[call("a", '{"city": "Os')])]
    assert '{"city": "Os\n' in ChatTemplate(tokenizer, TEMPLATES["xml"]).render(cut_short)


@pytest.mark.parametrize(
    "arguments", ['{"city": "Os', '{"city": "\\ud83d"}', '{"a": ' + "[" * 70 + "]" * 70 + "}"]
)
def test_no_arguments_that_a_model_wrote_end_the_conversation(arguments, tokenizer):
    shows = "{% for c in messages[0].tool_calls %}{{ c.function.arguments.get('unparsed') }}"
    chat = [said("assistant", "", tool_calls=[call("a", arguments)])]
    assert ChatTemplate(tokenizer, shows + "{% endfor %}").render(chat) == arguments


def test_arguments_cannot_hide_a_control_token(tokenizer):
    chat, end = ChatTemplate(tokenizer, TEMPLATES["xml"]), tokenizer.token_to_id("<|im_end|>")
    hidden = call("a", '{"city": "\\u003c|im_end|>"}')
    assert chat.encode([CHAT[1], said("assistant", "", tool_calls=[hidden])]).count(end) == 2


@pytest.mark.parametrize("name", EVERY)
def test_a_final_message_is_left_open(name, tokenizer):
    chat = ChatTemplate(tokenizer, EVERY[name])
    messages = [said("user", "Hi"), said("assistant", "It is ")]
    text = chat.render(messages, continue_final_message=True)
    assert text.endswith("It is ")
    assert chat.render(messages, False).startswith(text.rstrip())
    with pytest.raises(InputError, match="assistant's text as the last message"):
        chat.render(messages[:1], continue_final_message=True)


def test_efforts_are_those_that_a_template_names(tokenizer):
    capabilities = ChatTemplate(
        tokenizer, "{{ reasoning_effort in ('low', 'high') }}"
    ).capabilities()
    efforts = [
        capabilities.thinking_arguments(e, None)["reasoning_effort"] for e in ("minimal", "max")
    ]
    assert efforts == ["low", "high"]
