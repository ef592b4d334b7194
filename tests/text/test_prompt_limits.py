"""Long chats, many tools, and chats in which the user never speaks."""

import subprocess
import sys

import pytest

from tests.support.tool_templates import TEMPLATES
from treadle import InputError
from treadle.text import ChatTemplate, gather_images, load_tokenizer
from treadle.text.tools import checked_tools, read_tools

SYSTEM, EMPTY = {"role": "system", "content": "Be brief."}, {"role": "user", "content": ""}
CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
CALLER, RESULT = {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Rain"}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return load_tokenizer(tiny.folder)


@pytest.mark.parametrize(
    "rest", [[], [CALLER, RESULT], [{"role": "assistant", "content": "Hi"}]], ids=len
)
def test_a_template_that_needs_a_user_gets_an_empty_turn(rest, tokenizer):
    chat = ChatTemplate(tokenizer, TEMPLATES["xml"])
    assert chat.render([SYSTEM, *rest]) == chat.render([SYSTEM, EMPTY, *rest])
    assert not rest or chat.render(rest) == chat.render([EMPTY, *rest])
    assert "user" not in ChatTemplate(tokenizer, "chatml").render([SYSTEM, *rest[2:]])


def test_a_result_in_a_users_turn_is_no_question(tokenizer):
    check = """{% if messages[0].content.startswith('<tool_response>') %}
        {{- raise_exception('no query') }}{% endif %}"""
    chat = ChatTemplate(tokenizer, check + TEMPLATES["xml"])
    result = {"role": "user", "content": "<tool_response>Rain</tool_response>"}
    assert chat.render([result]) == chat.render([EMPTY, result])


def test_limits_come_before_any_other_check(tokenizer):
    with pytest.raises(InputError, match="100,000 messages, and the limit is 20,000"):
        ChatTemplate(tokenizer, "chatml").encode([{}] * 100_000)
    with pytest.raises(InputError, match="100,000 messages"):
        gather_images([{}] * 100_000, [])
    with pytest.raises(InputError, match="10,000 tools, and the limit is 2,048"):
        read_tools([{}] * 10_000)


def test_shared_tools_are_checked_and_read_once():
    tools = checked_tools([{"name": "f"}])
    assert checked_tools(tools) is tools
    assert read_tools(tools) is read_tools(tools)


def test_many_calls_in_a_message_do_not_multiply_its_text(tokenizer):
    template = TEMPLATES["llama"].replace("{{- '<|eot_id|>' }}", "{{ m.content }}")
    message = CALLER | {"content": "x" * 20_000, "tool_calls": [CALL] * 200}
    assert len(ChatTemplate(tokenizer, template).render([EMPTY, message])) < 100_000


@pytest.mark.extended
@pytest.mark.parametrize("joined", ["results", "parts"])
def test_joining_takes_linear_time(joined):
    """Copying the text so far for each piece would move 300 GB, far past the cap."""
    program = f"""
import resource
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from treadle.text.chat.history import adapted
from treadle.text.chat.messages import checked_messages
from treadle.text.chat.capabilities import TemplateCapabilities
text = "x" * 1600
messages = [{CALLER}] + [{{"role": "tool", "content": text}}] * 19_999
if {joined == "parts"}:
    messages = [{{"role": "user", "content": [{{"type": "text", "text": text}}] * 19_999}}]
capabilities = TemplateCapabilities("", lambda v: str([m["content"] for m in v["messages"]]))
print(adapted(checked_messages(messages, ""), None, capabilities)[0][-1]["content"].count(text))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "19999\n"
