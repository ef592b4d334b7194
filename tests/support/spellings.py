"""Chat templates in the spellings of many families: short ones of our own, and published ones.

Ours raise the objections that the published ones do. Those are others' work, so they stay outside
the repository, and their tests skip without them.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import tokenizers

from tests.support.tiny import save_tokenizer

PUBLISHED_FOLDER = Path(__file__).parents[3] / "shared" / "data" / "templates"


class Spelling(NamedTuple):
    form: str
    ends: str  # the tokens that end an answer and a call, or one for both
    text: str | None = None  # None for a published template
    more_controls: str = ""  # which the template does not spell


_QUOTE_TOKEN = """
{%- macro value(v) %}
    {%- if v is string %}<|"|>{{ v }}<|"|>
    {%- elif v is mapping %}{{ '{' }}
        {%- for k in v %}{{ ',' if not loop.first }}{{ k }}:{{ value(v[k]) }}{% endfor %}{{ '}' }}
    {%- elif v is sequence %}[
        {%- for item in v %}{{ ',' if not loop.first }}{{ value(item) }}{% endfor %}]
    {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- for tool in tools or [] %}<|tool>{{ tool.function.name }}<tool|>{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'tool' %}<|tool_response>{{ value(m.content) }}<tool_response|>
    {%- else %}
        {%- if loop.first or loop.previtem.role != 'tool' %}
            {{- '<|turn>' ~ m.role | replace('assistant', 'model') ~ '\n' }}
        {%- endif %}
        {%- if m.reasoning_content %}
            {{- '<|channel>thought\n' ~ m.reasoning_content ~ '\n<channel|>' }}
        {%- endif %}
        {%- for c in m.tool_calls or [] -%}
            <|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>
        {%- endfor %}
        {{- m.content ~ '<turn|>\n' if not m.tool_calls }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
    {{- '<|turn>model\n' ~ ('<|channel>thought\n<channel|>' if not enable_thinking) }}
{%- endif %}
"""

_HARMONY = """
{{- '<|start|>system<|message|>Reasoning: ' ~ reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ '\n' + tool.function.name + tool.function.description }}
    {%- for p in (tool.function.parameters or {}).get('properties', {}).values() %}
        {{- ' ' + p.default if p.enum and p.default is defined }}
    {%- endfor %}
{%- endfor %}<|end|>
{%- set last = namespace(name=none) %}
{%- for m in messages %}
    {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
    {%- endif %}
    {%- if m.tool_calls %}
        {{- raise_exception('text or reasoning, not both') if m.content and m.thinking }}
        {%- set last.name = 'functions.' + m.tool_calls[0].function.name -%}
        <|start|>assistant to={{ last.name }}<|channel|>commentary json<|message|>
        {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
    {%- elif m.role == 'tool' %}<|start|>{{ last.name }}<|message|>{{ m.content }}<|end|>
    {%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>
        {{- m.content + ('<|return|>' if loop.last else '<|end|>') }}
    {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}
"""

_ARG_KEY = """[gMASK]{{ tools | tojson if tools }}
{%- for m in messages %}
    {{- '<|observation|>' if m.role == 'tool' else '<|assistant|>' if m.role == 'assistant'
        else '<|user|>' }}
    {{- 'GAP<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}
    {{- 'GAP' ~ m.content if m.content }}
    {%- for c in m.tool_calls or [] %}{{ 'GAP<tool_call>' ~ c.function.name }}
        {%- for k, v in c.function.arguments.items() %}
            {{- 'GAP<arg_key>' ~ k ~ '</arg_key>GAP<arg_value>' }}
            {{- v if v is string else v | tojson }}</arg_value>
        {%- endfor %}{{ 'GAP</tool_call>' }}
    {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>
    {{- 'GAP<think></think>' if enable_thinking is false }}
{%- endif %}
"""

_CHATML = """
{%- if tools %}{{ '<|im_start|>system\n' }}TOOLS<|im_end|>{% endif %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content }}CALLS<|im_end|>{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
"""
_PYTHON_LINES = """{% if m.tool_calls %}<function_calls>
{%- for c in m.tool_calls %}{{ '\n' if not loop.first }}{{ c.function.name }}(
    {%- for k, v in c.function.arguments.items() %}{{ ', ' if not loop.first }}
        {{- k }}={{ v | tojson }}
    {%- endfor %})
{%- endfor %}</function_calls>{% endif %}"""
_CLOSED_LIST = """{% if m.tool_calls %}<TOOLCALL>
{{- m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>{% endif %}"""
_XML = """{% for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}
{{- '<tool_call>\n<function=' ~ c.function.name ~ '>\n' }}
    {%- for k, v in c.function.arguments.items() %}
        {{- '<parameter=' ~ k ~ '>\n' ~ (v if v is string else v | tojson) ~ '\n</parameter>\n' }}
    {%- endfor %}{{ '</function>\n</tool_call>' }}
{%- endfor %}"""
_THINKING_PARTS = """
{{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' if tools }}
{%- for m in messages %}
    {%- if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]
    {%- else %}
        {%- for p in ([{'text': m.content}] if m.content is string else m.content) %}
            {{- '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}
        {%- endfor %}
        {%- for c in m.tool_calls or [] -%}
            [TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}
        {%- endfor %}</s>
    {%- endif %}
{%- endfor %}
"""
_CALL_IDS = _THINKING_PARTS.replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]")
_ONLY_PARTS = """
{%- for m in messages %}{{ m.role | capitalize }}: {% for p in m.content %}{{ p.text }}{% endfor %}
    {{- '<end_of_utterance>\n' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt }}
"""


def _chatml(tools, calls=""):
    return _CHATML.replace("CALLS", calls).replace("TOOLS", tools.replace("@", "{{tools|tojson}}"))


_GEMMA, _OSS = "<turn|> <|tool_response>", "<|return|> <|call|>"
_GLM, _TURN = "<|user|> <|observation|>", "<|im_end|>"
_LFM = "<|tool_call_start|> <|tool_call_end|>"
_RESPONSE = "{{ 'Use <think></think> and <response></response>.' if thinking }}"
OWN = {
    "quote-token": Spelling("quote-token", _GEMMA, _QUOTE_TOKEN),
    "harmony": Spelling("harmony", _OSS, _HARMONY, "<|constrain|>"),
    "arg-key": Spelling("arg-key", _GLM, _ARG_KEY.replace("GAP", "")),
    "arg-key-lines": Spelling("arg-key", _GLM, _ARG_KEY.replace("GAP", "\n")),
    "python-list": Spelling("python-list", _TURN, _chatml("<|tool_list_start|>@"), _LFM),
    "python-lines": Spelling("python-lines", _TURN, _chatml("<functions>@", _PYTHON_LINES)),
    "json-list": Spelling("json-list", _TURN, _RESPONSE + _chatml("Begin with <|tool_call|>: @")),
    "closed-json-list": Spelling("closed-json-list", _TURN, _chatml("@", _CLOSED_LIST)),
    "thinking-parts": Spelling("mistral", "</s>", _THINKING_PARTS),
    "call-ids": Spelling("mistral-id", "</s>", _CALL_IDS),
    "xml": Spelling("xml", _TURN, _chatml("@", _XML)),
    "only-parts": Spelling("hermes", "<end_of_utterance>", _ONLY_PARTS),
}
PUBLISHED = {
    "google-gemma-4-31B-it": Spelling("quote-token", _GEMMA),
    "gemma-3-it": Spelling("hermes", "<end_of_turn>"),
    "google-gemma-2-2b-it": Spelling("hermes", "<end_of_turn>"),
    "openai-gpt-oss-120b": Spelling("harmony", _OSS, None, "<|constrain|>"),
    "Qwen-Qwen3-0.6B": Spelling("hermes", _TURN),
    "qwen3_vl": Spelling("hermes", _TURN),
    "Qwen3-VL-Thinking": Spelling("hermes", _TURN),
    "Qwen3-Next-Instruct": Spelling("hermes", _TURN),
    "Qwen3-Next-Thinking": Spelling("hermes", _TURN),
    "Qwen3-Coder": Spelling("xml", _TURN),
    "SmolVLM-256M-Instruct": Spelling("hermes", "<end_of_utterance>"),
    "idefics3": Spelling("hermes", "<end_of_utterance>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": Spelling("mistral", "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": Spelling("mistral-id", "</s>"),
    "glm4moe": Spelling("arg-key", _GLM),
    "GLM-4.6": Spelling("arg-key", _GLM),
    "GLM-4.7-Flash": Spelling("arg-key", _GLM),
    "ibm-granite-granite-3.3-2B-Instruct": Spelling("json-list", "<|end_of_text|>"),
    "ibm-granite-granite-4.0": Spelling("hermes", "<|end_of_text|>"),
    "ibm-granite-granite-4.1": Spelling("hermes", "<|end_of_text|>"),
    "NVIDIA-Nemotron-Nano-v2": Spelling("closed-json-list", "<SPECIAL_12>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Spelling("xml", _TURN),
    "LFM2-8B-A1B": Spelling("python-list", _TURN, None, _LFM),
    "LFM2.5-Instruct": Spelling("python-list", _TURN, None, _LFM),
    "LFM2.5-8B-A1B": Spelling("python-list", _TURN),
    "SmolLM3-3B": Spelling("hermes", _TURN),
    "OLMo-2-0425-1B-Instruct": Spelling("hermes", "<|endoftext|>"),
    "Olmo-3.1-32B-Instruct": Spelling("python-lines", _TURN),
}
SPELLINGS = OWN | PUBLISHED
NAMES = [*OWN, *(pytest.param(name, marks=pytest.mark.extended) for name in PUBLISHED)]
_CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?g?[A-Z_]{4,}]|</?(?:arg_\w+|function_calls)>')
_OPENED = re.compile(r"(<think>\s*)?(</think>\s*)?$")


def template_of(name):
    path = PUBLISHED_FOLDER / f"{name}.jinja"
    if name in PUBLISHED and not path.exists():
        pytest.skip("needs the published chat templates")
    return SPELLINGS[name].text or path.read_text()


def save_spelling(folder, name):
    """Saves a tokenizer with this template and its control tokens. It declares one end token."""
    template, spelling = template_of(name), SPELLINGS[name]
    save_tokenizer(folder, 270)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    controls = {*_CONTROL.findall(template), *f"{spelling.ends} {spelling.more_controls}".split()}
    backend.add_special_tokens(sorted(controls))
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<|endoftext|>", "eos_token": spelling.ends.split()[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def reply_in(render, name, history, message, tools=None):
    """What a template writes for the assistant's `message`, without the end token.

    `render` is `ChatTemplate.render` or its like. The reply includes a thinking tag that the prompt
    would have opened.
    """
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
        for call in message.get("tool_calls", ())
    ]
    arguments = {"tools": tools, "enable_thinking": True}
    prompt = _OPENED.sub("", render(history, True, **arguments), count=1)
    whole = render([*history, message, *results], False, **arguments)
    if whole.count("<think>") > whole.count("</think>"):  # it takes a last message for a beginning
        whole = render([*history, message, history[-1]], False, **arguments)
    assert whole.startswith(prompt)
    ends = "|".join(map(re.escape, SPELLINGS[name].ends.split()))
    return re.split(f"\n?(?=<SPECIAL_12>)|{ends}", whole[len(prompt) :])[0]


def said(content, calls=(), **more):
    """An assistant's message. Each call is a name and its arguments."""
    listed = [
        {
            "id": f"call0000{i}",
            "type": "function",
            "function": {"name": n, "arguments": json.dumps(a)},
        }
        for i, (n, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, **more} | (
        {"tool_calls": listed} if calls else {}
    )
